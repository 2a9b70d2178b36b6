"""A handler's circuit breaker, and the evidence that tells a bad event from a bad dependency."""

import logging
from collections.abc import Callable
from random import Random

from msgspec import Struct

from shared.consumer.cursor import MAX_NOTES, Waiting
from shared.consumer.document import CACHE_SECONDS, Document, Versioned
from shared.consumer.errors import Unavailable
from shared.consumer.ports import BlobStore, Clock

log = logging.getLogger(__name__)

EVENTS_TO_OPEN = 3
"""Events in a row that fail for an unknown cause. One alone may just be a bad event."""

STRIKES_TO_CONDEMN = 4
"""Three rounds with a success before and after each, and then a last chance."""

_WITNESS_SLACK_SECONDS = 15.0
"""A suspect on a quiet partition is tried by `upkeep`, which may come this much later."""


class Change(Struct, frozen=True):
    at: float
    opened: bool
    reason: str


class BreakerState(Versioned, kw_only=True):
    open_until: float | None = None
    reason: str = ""
    prober: int = 0
    changes: list[Change] = []
    troubled_at: float = 0.0
    """When the dependency was last shown to fail good events. Earlier strikes are void."""
    witness_wanted_until: float = 0.0
    succeeded_at: float = 0.0
    """Kept up only while a witness is wanted."""


class Breaker:
    def __init__(
        self, name: str, store: BlobStore, clock: Clock, random: Random, cooldown_seconds: float
    ) -> None:
        self.name = name
        self.cooldown_seconds = cooldown_seconds
        self.successes = 0
        self._clock, self._random = clock, random
        self._document = Document(store, f"breakers/{name}.json", BreakerState, clock)
        self._succeeded_at = 0.0
        self._failed_events = 0

    @property
    def state(self) -> BreakerState:
        return self._document.value

    @property
    def is_open(self) -> bool:
        return self._document.value.open_until is not None

    async def refresh(self, max_age_seconds: float = CACHE_SECONDS) -> None:
        await self._document.read(max_age_seconds)

    def admits_calls(self, *, suspects_only: bool = False) -> bool:
        """Lanes with nothing but suspects hold back, so that another event gets the probe."""
        until = self.state.open_until
        delay_seconds = self.cooldown_seconds / 2 if suspects_only else 0
        return until is None or self._clock() >= until + delay_seconds

    async def claim_probe(self) -> bool:
        """Win the one call of this cooldown."""
        now, prober = self._clock(), self._random.getrandbits(52)

        def claim(state: BreakerState) -> None:
            if state.open_until is not None and now >= state.open_until:
                state.open_until, state.prober = now + self.cooldown_seconds, prober

        return await self._change(claim) and self.state.prober == prober

    def note_success(self, started_at: float) -> None:
        self.successes += 1
        self._failed_events = 0
        if started_at > self._succeeded_at:
            self._succeeded_at = started_at

    def note_failed_event(self) -> bool:
        """Count an event's first failed round, and say whether that is enough to open."""
        self._failed_events += 1
        return self._failed_events >= EVENTS_TO_OPEN

    async def open(self, reason: str, wait_seconds: float = 0.0) -> None:
        if self.is_open and not wait_seconds:
            return
        now, was_open = self._clock(), self.is_open

        def edit(state: BreakerState) -> None:
            if state.open_until is None:
                state.changes = [*state.changes, Change(now, True, reason)][-MAX_NOTES:]
                state.open_until, state.reason = now + self.cooldown_seconds, reason
                state.troubled_at = now
            if now + wait_seconds > state.open_until + 1:
                state.open_until, state.reason = now + wait_seconds, reason

        if await self._change(edit) and not was_open:
            log.warning("The breaker of %s opened: %s", self.name, reason)

    async def close(self) -> None:
        now = self._clock()

        def edit(state: BreakerState) -> None:
            if state.open_until is not None:
                state.changes = [*state.changes, Change(now, False, "")][-MAX_NOTES:]
                state.open_until, state.reason = None, ""

        if await self._change(edit):
            log.info("The breaker of %s closed", self.name)

    def has_witness(self, waiting: Waiting, round_started_at: float) -> bool:
        """Whether another event succeeded just before this round, and after the last strike."""
        succeeded_at = max(self._succeeded_at, self.state.succeeded_at)
        just_before = round_started_at - self.cooldown_seconds - _WITNESS_SLACK_SECONDS
        return succeeded_at > max(waiting.struck_at, self.state.troubled_at, just_before)

    def strike(self, waiting: Waiting, round_started_at: float) -> bool:
        """Hold a failed round against an event, if there is a witness."""
        if waiting.struck_at <= self.state.troubled_at:
            waiting.strikes = 0
        if not self.has_witness(waiting, round_started_at):
            return False
        waiting.strikes += 1
        waiting.struck_at = self._clock()
        return True

    async def share_evidence(self, *, suspects: bool, recovered: bool) -> None:
        """Tell other instances what a step has seen, if any of it is news to them."""
        now, state, often = self._clock(), self.state, self.cooldown_seconds / 3
        lasting = 20 * self.cooldown_seconds + _WITNESS_SLACK_SECONDS
        news: dict[str, float] = {}
        if suspects and state.witness_wanted_until < now + lasting / 2:
            news["witness_wanted_until"] = now + lasting
        if recovered and now - state.troubled_at > often:
            news["troubled_at"] = now
        if state.witness_wanted_until > now and self._succeeded_at - state.succeeded_at > often:
            news["succeeded_at"] = self._succeeded_at

        def edit(state: BreakerState) -> None:
            for field, value in news.items():
                setattr(state, field, max(value, getattr(state, field)))

        if news:
            await self._change(edit)

    async def _change(self, edit: Callable[[BreakerState], None]) -> bool:
        """A store that fails here must not cost a step the record of its effects."""
        try:
            return await self._document.change(edit)
        except Unavailable as error:
            log.warning("The breaker of %s could not be saved: %s", self.name, error)
            return False
