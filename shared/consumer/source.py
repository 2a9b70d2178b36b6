"""Where a lane's next events come from: the trigger's batch if it joins on, or else the hub."""

import asyncio
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from operator import attrgetter

from msgspec import Struct

from shared.consumer.cursor import MAX_WAITING_BYTES, Cursor, Note
from shared.consumer.errors import Unavailable
from shared.consumer.ledger import Ledger
from shared.consumer.ports import Event
from shared.consumer.reporting import log
from shared.consumer.scope import Scope
from shared.consumer.units import Scan

MAX_READ_EVENTS = 2_000
_OVERTAKEN_SECONDS = 2.0

_sequence = attrgetter("sequence_number")


class Offer:
    """A trigger's batch, which the lanes of one consumer share."""

    def __init__(self, events: list[Event]) -> None:
        self.events = events
        self.first, self.end = events[0].sequence_number, events[-1].sequence_number + 1
        self.scan: Scan | None = None
        self.passed_at: float | None = None
        """When another lane got to the end of it."""

    def holds_others_back(self) -> bool:
        """One handler's long catch-up must not keep the next batch from the others."""
        now = asyncio.get_running_loop().time()
        return self.passed_at is not None and now - self.passed_at > _OVERTAKEN_SECONDS


class Stretch(Struct):
    """Every event that there is from the cursor up to `end`."""

    events: list[Event]
    end: int
    replay: bool = False
    caught_up: bool = False
    """They came from the hub, not from a trigger."""


async def locate(scope: Scope, ledger: Ledger) -> Cursor:
    """Start the cursor if there is none, and again if the hub has been recreated."""
    hub, partition, cursor = scope.hub, ledger.lane.partition, ledger.cursor
    created_at = (await hub.info()).created_at
    if cursor is None:
        if (since := scope.world.start_enqueued_at) is not None and not scope.consumer.compacted:
            start = await hub.find(partition, group=scope.policy.catchup_group, enqueued_at=since)
        else:
            start = (await hub.partition(partition)).first_sequence
        return await ledger.start(created_at, start)
    if not cursor.belongs_to(created_at):
        text = f"the hub was recreated at sequence number {cursor.next_sequence}; starting from 0"
        log.warning("%s: %s", ledger.lane, text)
        cursor.add_note(Note("recreated", scope.world.clock(), text))
        cursor.hub_created_at, cursor.recreated = created_at, True
        cursor.next_sequence, cursor.covered = 0, []
        ledger.dirty = ledger.urgent = True
    return cursor


async def next_stretch(
    scope: Scope, ledger: Ledger, cursor: Cursor, offer: Offer | None, goal: int
) -> Stretch:
    """The next events before `goal`. There may be none, if the cursor only had to move."""
    start = cursor.next_sequence
    replay, end = cursor.stretch(goal)
    if replay and not scope.handler.repeatable:
        return Stretch([], end, replay)
    if offer and cursor.recreated and offer.events[0].enqueued_at < cursor.hub_created_at:
        raise Unavailable("the batch comes from a hub that has since been deleted")
    if offer and offer.first <= start:
        events, caught_up = offer.events, False
        if start > offer.first:
            events = events[bisect_left(events, start, key=_sequence) :]
    else:
        events, caught_up = [], True
    if caught_up or not (scope.consumer.compacted or events[0].sequence_number == start):
        end = min(end, offer.first) if offer and offer.first > start else end
        limit, group = min(MAX_READ_EVENTS, end - start), scope.policy.catchup_group
        events = await scope.hub.read(ledger.lane.partition, group=group, start=start, limit=limit)
        caught_up = True
    if not scope.consumer.compacted:
        if not events or events[0].sequence_number > start:
            return await _missing(scope, ledger, cursor, events, Stretch([], end, replay))
        if events[-1].sequence_number - start >= len(events):
            events = [e for index, e in enumerate(events) if e.sequence_number == start + index]
    if not events or events[0].sequence_number >= end:
        return Stretch([], end, replay, caught_up)
    if events[-1].sequence_number >= end:
        events = events[: bisect_left(events, end, key=_sequence)]
    sizes = [len(event.body) for event in events]
    if sum(sizes) > MAX_WAITING_BYTES:
        events = events[: bisect_left(list(accumulate(sizes)), MAX_WAITING_BYTES) + 1]
    return Stretch(events, events[-1].sequence_number + 1, replay, caught_up)


async def _missing(
    scope: Scope, ledger: Ledger, cursor: Cursor, later: Sequence[Event], stretch: Stretch
) -> Stretch:
    """Record a range that left the hub before it was read, and move past it."""
    start, lane = cursor.next_sequence, ledger.lane
    if later:
        resumes = later[0].sequence_number
    else:
        resumes = (await scope.hub.partition(lane.partition)).first_sequence
    if not cursor.belongs_to((await scope.hub.info()).created_at):
        raise Unavailable("the hub has just been recreated")
    if resumes <= start:
        raise Unavailable(f"the hub did not return event {start} of partition {lane.partition}")
    end = min(resumes, stretch.end)
    if not stretch.replay:
        text = f"events {start} to {end - 1} left the hub before they could be read"
        log.error("%s: %s", lane, text)
        cursor.add_note(Note("expired", scope.world.clock(), text))
        cursor.count(Counter(expired=end - start))
        scope.world.metrics.count("events", end - start, scope.labels | {"outcome": "expired"})
    cursor.advance(end)
    ledger.dirty = ledger.urgent = True
    return Stretch([], end, stretch.replay)
