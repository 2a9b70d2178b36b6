"""Publishing stored dead letters to their hub, at least once."""

import asyncio
import math
from itertools import groupby

import msgspec

from shared.consumer import journal
from shared.consumer.cursor import LaneId, Letter
from shared.consumer.document import Document, Versioned
from shared.consumer.errors import EventTooLarge, Unavailable
from shared.consumer.locks import PerLoop
from shared.consumer.ports import Outgoing
from shared.consumer.reporting import log
from shared.consumer.scope import Budget, World

DEAD_LETTER_HUB = "dead-letters"

_INLINE_LETTERS = 100
_INLINE_SECONDS = 2.0
_PAUSE_AFTER_FAILURE_SECONDS = 30.0
_SURELY_FITS_BYTES = 100_000
_SEND_LETTERS = 500


class Published(Versioned, kw_only=True):
    page: int = 0
    letters: int = 0
    """How many of the next page."""


class Publisher:
    """Its mark is a blob apart from the cursor, so that publishing never holds up a lane."""

    def __init__(self, world: World, lane: LaneId) -> None:
        self._world, self._lane = world, lane
        self._mark = Document(world.store, f"{lane.path('published')}.json", Published, world.clock)
        self._lock = PerLoop(asyncio.Lock)
        self._failed_at = -math.inf

    async def pages_waiting(self, head: str | None) -> int:
        if journal.page_number(head) > self._mark.value.page:
            await self._mark.read(0)
        return max(journal.page_number(head) - self._mark.value.page, 0)

    async def publish_few(self, head: str | None, budget: Budget) -> None:
        """For a trigger: a flood, a backlog or a slow hub is left to `upkeep`."""
        now = self._world.clock()
        if journal.page_number(head) <= self._mark.value.page or head is None:
            return
        if self._lock.get().locked() or now - self._failed_at < _PAUSE_AFTER_FAILURE_SECONDS:
            return
        try:
            async with asyncio.timeout(_INLINE_SECONDS):
                if await self.pages_waiting(head) <= 3:
                    await self.publish(head, budget, most=_INLINE_LETTERS)
        except (Unavailable, TimeoutError):
            self._failed_at = now
            log.warning("%s: the dead letters are stored, and will be published later", self._lane)

    async def publish(self, head: str | None, budget: Budget, most: float = math.inf) -> bool:
        """Publish up to the committed page `head`, and say whether any are left."""
        store = self._world.store
        async with self._lock.get():
            if not await self.pages_waiting(head):
                return False
            for name in await journal.page_names(store, self._lane, head, self._mark.value.page):
                page, number = await journal.read_page(store, name), journal.page_number(name)
                letters = [x for x in page.letters if x.state == "open" and x.publish]
                done = self._mark.value.letters if self._mark.value.page == number - 1 else 0
                while self._mark.value.page < number:
                    if not budget.is_open or len(letters) > most:
                        return True
                    await self._send(letters[done : done + _SEND_LETTERS], name)
                    done += _SEND_LETTERS
                    await self._move_mark(
                        (number, 0) if done >= len(letters) else (number - 1, done)
                    )
        return False

    async def _move_mark(self, to: tuple[int, int]) -> None:
        def edit(mark: Published) -> None:
            mark.page, mark.letters = max(to, (mark.page, mark.letters))

        await self._mark.change(edit)

    async def _send(self, letters: list[Letter], page: str) -> None:
        hub = self._world.hub(DEAD_LETTER_HUB)
        for small, group in groupby(letters, lambda letter: _size(letter) < _SURELY_FITS_BYTES):
            if small:
                await hub.send([_whole(letter) for letter in group])
                continue
            for letter in group:
                try:
                    await hub.send([_whole(letter)])
                except EventTooLarge:
                    await hub.send([_pointer(letter, page)])


def _size(letter: Letter) -> int:
    return len(letter.event.body) + len(msgspec.json.encode(letter.event.properties))


def _whole(letter: Letter) -> Outgoing:
    event = letter.event
    properties = (event.properties or {}) | _annotations(letter)
    return Outgoing(event.body, event.key, properties, event.content_type)


def _pointer(letter: Letter, page: str) -> Outgoing:
    body = msgspec.json.encode({"id": letter.id, "blob": page})
    return Outgoing(body, letter.event.key, _annotations(letter) | {"homewatch-pointer": page})


def _annotations(letter: Letter) -> dict[str, str]:
    return {
        "homewatch-version": "1",
        "homewatch-id": letter.id,
        "homewatch-consumer": letter.lane.consumer,
        "homewatch-handler": letter.lane.handler,
        "homewatch-hub": letter.hub,
        "homewatch-partition": letter.lane.partition,
        "homewatch-sequence-number": str(letter.event.sequence_number),
        "homewatch-attempts": str(letter.attempts),
        "homewatch-rounds": str(letter.rounds),
        "homewatch-error": letter.error,
    }
