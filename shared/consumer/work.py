"""One step of a lane: the events that wait, and the next stretch, from decoding to the record."""

import copy
from collections import Counter
from collections.abc import Iterable, Sequence

from shared.consumer import lease
from shared.consumer.calls import Caller, Failure
from shared.consumer.cursor import Note, Waiting
from shared.consumer.delivery import Batch
from shared.consumer.errors import BadEvent, Conflict, Unavailable, describe
from shared.consumer.keys import KeyWindow
from shared.consumer.ledger import Ledger
from shared.consumer.outcomes import record
from shared.consumer.ports import Event
from shared.consumer.reporting import log
from shared.consumer.scope import Budget, Scope
from shared.consumer.source import Offer, Stretch
from shared.consumer.step import Step
from shared.consumer.units import (
    Readable,
    Scan,
    Unit,
    choose,
    default_order_key,
    make_readable,
    open_unit,
    scan,
)


class Work:
    def __init__(
        self,
        scope: Scope,
        ledger: Ledger,
        keys: KeyWindow,
        due: list[Waiting],
        closed: set[str],
        stretch: Stretch,
        offer: Offer | None,
    ) -> None:
        assert ledger.cursor is not None
        self._scope, self._ledger, self._keys, self._cursor = scope, ledger, keys, ledger.cursor
        self._due, self._closed, self._stretch, self._offer = due, closed, stretch, offer
        first = due[0].event if due else next(iter(stretch.events), None)
        self._first = first.sequence_number if first else -1
        size = len(due) + len(stretch.events)
        self._tenure = lease.Tenure(scope, ledger, self._cursor, size, self._first)
        self._units: list[Unit] = []
        self._has_begun = False
        self.recovered = False
        """A suspect succeeded after all."""
        self._counts: Counter[str] = Counter()

    async def run(self, budget: Budget) -> bool:
        """Do it, leave the result in the ledger, and say whether anything changed."""
        scope, cursor = self._scope, self._cursor
        caller = Caller(scope, budget, self._tenure.holds)
        step = Step(self._ledger.lane, caller, self._keys, self._closed)
        try:
            async with self._tenure.lasting():
                # The first step after a start is always leased, so a crash in it leaves a trace.
                if not self._ledger.own or cursor.crashes or cursor.singles_left:
                    await self._tenure.take()
                await self._settle(caller, step)
        except BaseException:
            if self._has_begun and self._ledger.cursor is cursor:
                self._record(caller, step)  # Or the calls that finished would be made again.
            raise
        if self._ledger.cursor is not cursor:
            raise Conflict(f"{self._ledger.lane} was taken over")
        return self._record(caller, step)

    async def _settle(self, caller: Caller, step: Step) -> None:
        scope, stretch = self._scope, self._stretch
        if self._cursor.singles_left and lease.is_culprit(self._cursor, self._first):
            self._units = [self._condemned()]
            await step.run(self._units)
            return
        events = stretch.events
        if scope.handler.headers:
            events = [event for event in events if scope.handler.wants(event)]
        readable = await make_readable(scope, events)
        waiting = [copy.copy(entry) for entry in self._due]
        reopened = await make_readable(scope, [entry.event for entry in waiting])
        self._units = [open_unit(scope, *pair) for pair in zip(waiting, reopened, strict=True)]
        chosen, failure = None, None
        if self._takes_whole(caller) or scope.handler.when:
            chosen = choose(scope, self._scan(events, readable))
        if chosen and self._takes_whole(caller) and self._only_bad_flaws(chosen):
            try:
                await self._call_whole(caller, step, chosen)
                return
            except Failure as raised:
                if not chosen.values:
                    raise Unavailable(describe(raised.error or raised)) from None
                failure = raised
        self._units += self._open(events, readable, chosen)
        self._counts["filtered"] = len(stretch.events) - len(self._units) + len(waiting)
        if any(unit.items for unit in self._units):
            if not scope.handler.repeatable or scope.handler.idempotency_key:
                await self._tenure.take()
            if scope.handler.idempotency_key:
                await self._keys.load(self._cursor, scope.world.clock())
        self._has_begun = True
        await step.run(self._units, failure)

    def _open(
        self, events: list[Event], readable: Sequence[Readable], chosen: Scan | None
    ) -> list[Unit]:
        """A unit for each event, less those that a scan has shown to be of no interest."""
        pairs: Iterable[tuple[Event, Readable]] = zip(events, readable, strict=True)
        if chosen:
            wanted = {event.sequence_number for event in chosen.sources}.union(chosen.flaws)
            pairs = [pair for pair in pairs if pair[0].sequence_number in wanted] if wanted else ()
        scope, created_at, replay = self._scope, self._cursor.hub_created_at, self._stretch.replay
        return [open_unit(scope, Waiting(e, created_at, "", replay), ready) for e, ready in pairs]

    def _takes_whole(self, caller: Caller) -> bool:
        """Whether one call can settle the stretch, with nothing kept for each event."""
        handler = self._scope.handler
        per_event = handler.idempotency_key or handler.max_age_seconds or handler.strict_order
        in_trouble = self._cursor.waiting or self._scope.policy.on_bad_event == "stop"
        return handler.takes_batches and handler.repeatable and not (per_event or in_trouble)

    def _only_bad_flaws(self, chosen: Scan) -> bool:
        return all(isinstance(flaw, BadEvent) for flaw in chosen.flaws.values())

    def _scan(self, events: list[Event], readable: Sequence[Readable]) -> Scan:
        offer = self._offer
        if offer is None or events is not offer.events:
            return scan(self._scope, events, readable)
        offer.scan = offer.scan or scan(self._scope, events, readable)
        return offer.scan

    async def _call_whole(self, caller: Caller, step: Step, chosen: Scan) -> None:
        cursor, stretch = self._cursor, self._stretch
        covers, partition = range(cursor.next_sequence, stretch.end), self._ledger.lane.partition
        rejected: dict[int, BadEvent] = {}
        if chosen.values or self._scope.consumer.compacted:
            batch = Batch(chosen.sources, partition, cursor.hub_created_at, covers)
            batch = await caller.round(chosen.values, batch)
            rejected = {chosen.sources[i].sequence_number: e for i, e in batch._rejected.items()}
        for event in stretch.events if rejected or chosen.flaws else ():
            cause = rejected.get(event.sequence_number)
            if (flaw := chosen.flaws.get(event.sequence_number)) or cause:
                self._units.append(Unit(self._waiting(event), [], flaw, cause=cause))
                self._units[-1].waiting.rejection = describe(cause) if cause else ""
        await step.run(self._units)
        taken = {event.sequence_number for event in chosen.sources}
        handled = len(taken.difference(rejected, chosen.flaws) if self._units else taken)
        self._counts.update(
            handled=handled, filtered=len(stretch.events) - handled - len(self._units)
        )
        await caller.close_breaker()

    def _condemned(self) -> Unit:
        """The event that keeps killing the process, which must not even be decoded again."""
        waiting = copy.copy(self._due[0]) if self._due else self._waiting(self._stretch.events[0])
        waiting.order_key = waiting.order_key or default_order_key(waiting.event)
        waiting.attempts += self._cursor.culprit_crashes
        waiting.rejection = (
            f"the worker died or hung each of the {self._cursor.culprit_crashes} times "
            "that it ran this event alone"
        )
        return Unit(waiting, [])

    def _waiting(self, event: Event) -> Waiting:
        return Waiting(event, self._cursor.hub_created_at, replay=self._stretch.replay)

    def _record(self, caller: Caller, step: Step) -> bool:
        scope, cursor, ledger, stretch = self._scope, self._cursor, self._ledger, self._stretch
        before, now = (cursor.next_sequence, cursor.waiting), scope.world.clock()
        ran = set(map(id, self._due))
        kept = [waiting for waiting in cursor.waiting if id(waiting) not in ran]
        counts = record(scope, ledger, cursor, kept, self._units)
        counts += Counter() if stretch.replay else self._counts
        cursor.count(counts)
        cursor.advance(stretch.end)
        if stretch.events:
            cursor.passed_enqueued_at = stretch.events[-1].enqueued_at
        lease.note_survival(cursor)
        if step.new_keys:
            self._keys.add(cursor, ledger, list(step.new_keys), now)
        if step.stopped:
            cursor.stopped = step.stopped
            cursor.add_note(Note("stopped", now, step.stopped))
            log.error("%s has stopped: %s", ledger.lane, step.stopped)
        ledger.dirty = True
        ledger.urgent |= cursor.waiting != before[1] or stretch.caught_up
        metrics = scope.world.metrics
        for outcome, amount in counts.items():
            metrics.count("events", amount, scope.labels | {"outcome": outcome})
        caller.counts["catch_up_events"] = len(stretch.events) * stretch.caught_up
        for name, amount in (+caller.counts).items():
            metrics.count(name, amount, scope.labels)
        self.recovered = step.recovered
        return (cursor.next_sequence, cursor.waiting) != before
