"""Pausing, resuming and rewinding a consumer, and giving up on events that will not pass."""

from collections.abc import Awaitable, Callable

from shared.consumer.cursor import Cursor, Note, Waiting
from shared.consumer.lane import Lane
from shared.consumer.locks import finish_all
from shared.consumer.outcomes import record
from shared.consumer.runtime import Runtime
from shared.consumer.scope import Switches
from shared.consumer.units import Unit

Position = Callable[[str], Awaitable[int | None]]
"""Gives a partition's next sequence number, or `None` to leave that partition alone."""


async def pause(runtime: Runtime, consumer: str) -> bool:
    """Start no more steps, on any instance. False if it was paused already."""

    def edit(switches: Switches) -> None:
        switches.paused_at = switches.paused_at or runtime.world.clock()

    return await runtime.switches(consumer).change(edit)


async def resume(runtime: Runtime, consumer: str) -> bool:
    """Undo a pause, and let stopped partitions try again. False if there was neither."""

    def edit(switches: Switches) -> None:
        switches.paused_at = None

    async def restart(lane: Lane) -> bool:
        async def clear(cursor: Cursor) -> None:
            cursor.stopped, lane.ledger.dirty = "", True

        cursor = await lane.peek()
        if stopped := bool(cursor and cursor.stopped):
            await lane.edit(clear)
        return stopped

    was_paused = await runtime.switches(consumer).change(edit)
    return any(await finish_all(map(restart, await runtime.all_lanes(consumer)))) or was_paused


def at_start(runtime: Runtime, consumer: str) -> Position:
    async def position(partition: str) -> int:
        return (await runtime.scopes(consumer)[0].hub.partition(partition)).first_sequence

    return position


def at_end(runtime: Runtime, consumer: str) -> Position:
    async def position(partition: str) -> int:
        return (await runtime.scopes(consumer)[0].hub.partition(partition)).next_sequence

    return position


def at_time(runtime: Runtime, consumer: str, enqueued_at: float) -> Position:
    hub, group = runtime.scopes(consumer)[0].hub, runtime.policy(consumer).catchup_group
    return lambda partition: hub.find(partition, group=group, enqueued_at=enqueued_at)


async def rewind(
    runtime: Runtime,
    consumer: str,
    to: Position,
    *,
    repeat_effects: bool = False,
    skip: bool = True,
) -> dict[str, int]:
    """Move every cursor, and give the new positions by partition.

    Repeatable handlers run again. The others run only for events that they have never seen,
    unless `repeat_effects`, which also forgets their idempotency keys. Without `skip`, a cursor
    that has not yet reached the position stays where it is.
    """
    partitions = (await runtime.scopes(consumer)[0].hub.info()).partitions
    found = zip(partitions, await finish_all(map(to, partitions)), strict=True)
    targets = {partition: target for partition, target in found if target is not None}

    async def move(lane: Lane) -> None:
        target, is_new = targets[lane.id.partition], await lane.peek() is None

        async def edit(cursor: Cursor) -> None:
            start = cursor.next_sequence
            if target > start and not (skip or is_new):
                return
            if repeat_effects:
                cursor.covered = [
                    (low, min(high, target)) for low, high in cursor.covered if low < target
                ]
                cursor.waiting = [
                    w for w in cursor.waiting if w.letter or not _is_from(cursor, w, target)
                ]
                cursor.key_chunks, cursor.recent_keys = [], b""
            if target != start:
                text = f"an operator moved the cursor from {start} to {target}"
                cursor.add_note(Note("rewound", runtime.world.clock(), text))
            cursor.next_sequence, cursor.passed_enqueued_at = target, 0.0
            lane.ledger.dirty = True

        await lane.edit(edit)

    await finish_all(move(lane) for p in targets for lane in runtime.lanes(consumer, p))
    return targets


def _is_from(cursor: Cursor, waiting: Waiting, sequence_number: int) -> bool:
    this_hub = cursor.belongs_to(waiting.hub_created_at)
    return this_hub and waiting.event.sequence_number >= sequence_number


async def give_up(runtime: Runtime, consumer: str, partition: str | None = None) -> int:
    """Dead-letter the events that stopped a partition or that wait for a witness. Say how many."""

    async def give_up_in(lane: Lane) -> int:
        async def edit(cursor: Cursor) -> None:
            units = [Unit(w, [], outcome="dead_lettered") for w in cursor.waiting if w.suspect]
            for unit in units:
                unit.waiting.rejection = f"given up by an operator: {unit.waiting.error}"
            kept = [waiting for waiting in cursor.waiting if not waiting.suspect]
            cursor.count(record(lane.scope, lane.ledger, cursor, kept, units))
            if units:
                cursor.stopped, lane.ledger.dirty = "", True

        cursor = await lane.peek()
        if suspects := sum(waiting.suspect for waiting in cursor.waiting) if cursor else 0:
            await lane.edit(edit)
        return suspects

    lanes = [x for x in await runtime.all_lanes(consumer) if partition in (None, x.id.partition)]
    return sum(await finish_all(map(give_up_in, lanes)))
