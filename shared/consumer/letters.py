"""Finding dead letters, and what an operator can do with them."""

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

from msgspec import Struct, structs

from shared.consumer import journal
from shared.consumer.cursor import Cursor, LaneId, Letter, Redrive
from shared.consumer.lane import Lane
from shared.consumer.locks import finish_all
from shared.consumer.ports import BlobStore
from shared.consumer.runtime import Runtime

MAX_ROUNDS = 5
REDRIVES_PER_SECOND = 100.0

_PAGE_LETTERS = 1_000
_PARALLEL_READS = 8
_PARTICULARS = re.compile(r"""'[^']*'|"[^"]*"|(?<!HTTP )(?<!UTF-)\b\d[\d.,:+TZ-]*""")


class Query(Struct, frozen=True, kw_only=True):
    """Letters that match every field that is set."""

    ids: Collection[str] | None = None
    consumer: str | None = None
    cause: str | None = None
    """Text within the error or its cause, in any letter case."""
    key: str | None = None
    since: float | None = None
    until: float | None = None

    def matches(self, letter: Letter) -> bool:
        return (
            (self.ids is None or letter.id in self.ids)
            and self.key in (None, letter.event.key)
            and (self.since is None or letter.failed_at >= self.since)
            and (self.until is None or letter.failed_at < self.until)
            and (
                self.cause is None
                or self.cause.casefold() in f"{letter.error}\n{cause_of(letter)}".casefold()
            )
        )


class Changed(Struct):
    letters: list[Letter]
    capped: list[Letter] = []
    """Left alone, because they have had all their rounds."""


def cause_of(letter: Letter) -> str:
    """The error without its numbers and quoted values, so that like letters group together."""
    return _PARTICULARS.sub("…", letter.error)[:200]


async def open_letters(runtime: Runtime, query: Query | None = None) -> list[Letter]:
    """Oldest first. A letter that is being redriven is not open, until that fails."""
    return [x for x in await all_letters(runtime, query) if x.state == "open"]


async def all_letters(runtime: Runtime, query: Query | None = None) -> list[Letter]:
    """Each letter once, as it stands. It is open as long as any handler has it open."""
    query, merged = query or Query(), {}
    latest = [x for entries in await _journals(runtime, query) for x in _latest(entries)]
    for letter in sorted(
        latest, key=lambda x: (x.state == "open", x.state == "redriving", x.publish)
    ):
        merged[letter.id] = letter
    matching = filter(query.matches, merged.values())
    return sorted(matching, key=lambda x: (x.failed_at, x.lane, x.event.sequence_number))


async def history(runtime: Runtime, letter_id: str) -> list[Letter]:
    """Every change of one letter, oldest first."""
    entries = [x for entries in await _journals(runtime, Query()) for x in entries]
    return sorted((x for x in entries if x.id == letter_id), key=lambda x: x.changed_at)


async def redrive(
    runtime: Runtime,
    query: Query,
    *,
    body: bytes | None = None,
    per_second: float = REDRIVES_PER_SECOND,
    max_rounds: int = MAX_ROUNDS,
    dry_run: bool = False,
) -> Changed:
    """Ask the handlers that failed to run the matching open letters again."""
    found = await _open_by_lane(runtime, query)
    capped = [x for letters in found.values() for x in letters if x.rounds >= max_rounds]
    found = {lane: [x for x in xs if x.rounds < max_rounds] for lane, xs in found.items()}
    total = sum(map(len, found.values()))

    def request(lane: Lane, cursor: Cursor, letters: list[Letter]) -> None:
        changes: dict[str, Any] = {
            "state": "redriving",
            "changed_at": runtime.world.clock(),
            "note": "redrive requested",
        }
        if body is not None:
            changes |= {"corrected_body": body, "note": "redrive requested, with a corrected body"}
        page = [structs.replace(x, rounds=x.rounds + 1, **changes) for x in letters]
        rate = per_second * len(found[lane]) / total
        cursor.redrives.append(Redrive(lane.ledger.add_page(cursor, page), len(page), rate))

    return Changed(await _change(found, request, dry_run), _once_each(capped))


async def discard(
    runtime: Runtime, query: Query, *, note: str = "", dry_run: bool = False
) -> Changed:
    """Close the matching open letters, and release what is parked behind them."""

    def close(lane: Lane, cursor: Cursor, letters: list[Letter]) -> None:
        now = runtime.world.clock()
        page = [structs.replace(x, state="discarded", changed_at=now, note=note) for x in letters]
        lane.ledger.add_page(cursor, page)
        ids = {letter.id for letter in letters}
        cursor.blocked = {key: id_ for key, id_ in cursor.blocked.items() if id_ not in ids}

    return Changed(await _change(await _open_by_lane(runtime, query), close, dry_run))


async def _change(
    found: dict[Lane, list[Letter]],
    edit: Callable[[Lane, Cursor, list[Letter]], None],
    dry_run: bool,
) -> list[Letter]:
    """One conditional write a lane, which passes over letters that have changed meanwhile."""

    async def change_lane(lane: Lane, letters: list[Letter]) -> list[Letter]:
        async def attempt(cursor: Cursor) -> None:
            entries = await _entries(lane.scope.world.store, lane.id, cursor.journal)
            now = {x.id: (x.state, x.rounds) for x in entries}
            same = [x for x in letters if now.get(x.id) == ("open", x.rounds)]
            same.sort(key=lambda x: (x.hub_created_at, x.event.sequence_number))
            for start in range(0, len(same), _PAGE_LETTERS):
                edit(lane, cursor, same[start : start + _PAGE_LETTERS])

        if letters and not dry_run:
            await lane.edit(attempt)
        return letters

    changed = await finish_all(change_lane(lane, letters) for lane, letters in found.items())
    return _once_each(letter for letters in changed for letter in letters)


async def _open_by_lane(runtime: Runtime, query: Query) -> dict[Lane, list[Letter]]:
    lanes = await _lanes(runtime, query)
    journals = await finish_all(map(_stored_entries, lanes))
    return {
        lane: [x for x in _latest(entries) if x.state == "open" and query.matches(x)]
        for lane, entries in zip(lanes, journals, strict=True)
    }


async def _journals(runtime: Runtime, query: Query) -> list[list[Letter]]:
    return await finish_all(map(_stored_entries, await _lanes(runtime, query)))


async def _lanes(runtime: Runtime, query: Query) -> list[Lane]:
    """From the stored cursors, so that letters can be read while the hub is down."""
    lanes = []
    for name in runtime.consumers:
        if query.consumer in (None, name):
            blobs = await runtime.world.store.list(f"cursors/{name}/")
            partitions = {blob.name.rpartition("/")[2].removesuffix(".json") for blob in blobs}
            lanes += [lane for id_ in sorted(partitions) for lane in runtime.lanes(name, id_)]
    return lanes


async def _stored_entries(lane: Lane) -> list[Letter]:
    cursor = await lane.peek()
    return await _entries(lane.scope.world.store, lane.id, cursor.journal if cursor else None)


async def _entries(store: BlobStore, lane: LaneId, head: str | None) -> list[Letter]:
    names, entries = await journal.page_names(store, lane, head), []
    for start in range(0, len(names), _PARALLEL_READS):
        some = names[start : start + _PARALLEL_READS]
        for page in await finish_all(journal.read_page(store, name) for name in some):
            entries += page.letters
    return entries


def _latest(entries: Iterable[Letter]) -> Iterable[Letter]:
    return {letter.id: letter for letter in entries}.values()


def _once_each(letters: Iterable[Letter]) -> list[Letter]:
    return list(_latest(letters))
