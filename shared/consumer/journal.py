"""A lane's dead letters, as a chain of immutable pages. A letter's last entry is its state.

A page counts only once the cursor names it or a successor, so a runner that crashed or lost its
lease cannot leave a letter for an event that someone else went on to handle.
"""

import hashlib
from collections import defaultdict

import msgspec

from shared.consumer import stored
from shared.consumer.cursor import LaneId, Letter
from shared.consumer.ports import BlobStore

JOURNAL_VERSION = 1


class Page(msgspec.Struct):
    version: int
    previous: str | None
    letters: list[Letter]


def letter_id(lane: LaneId, hub_created_at: float, sequence: int, *, undecodable: bool) -> str:
    """An event that cannot be decoded is one letter, however many handlers wanted it."""
    handler = "" if undecodable else lane.handler
    position = f"{lane.consumer}/{handler}/{hub_created_at:.3f}/{lane.partition}/{sequence}"
    return hashlib.blake2b(position.encode(), digest_size=10).hexdigest()


def encode(previous: str | None, letters: list[Letter]) -> bytes:
    return msgspec.json.encode(Page(JOURNAL_VERSION, previous, letters))


def page_number(name: str | None) -> int:
    return int(name.rpartition("/")[2].partition("-")[0]) if name else 0


async def read_page(store: BlobStore, name: str) -> Page:
    blob = await store.get(name)
    if blob is None:
        raise stored.damaged(name, "it is missing")
    return stored.load(name, blob.data, Page, version=JOURNAL_VERSION)


async def newest_page(store: BlobStore, lane: LaneId) -> str | None:
    pages = await store.list(f"{lane.path('letters')}/")
    return pages[-1].name if pages else None


async def page_names(store: BlobStore, lane: LaneId, head: str | None, after: int = 0) -> list[str]:
    """The committed pages whose number is above `after`, oldest first."""
    if head is None or page_number(head) <= after:
        return []
    rivals: dict[int, list[str]] = defaultdict(list)
    if page_number(head) > after + 1:
        for blob in await store.list(f"{lane.path('letters')}/"):
            rivals[page_number(blob.name)].append(blob.name)
    names = [head]
    for number in range(page_number(head) - 1, after, -1):
        if len(rivals[number]) == 1:
            names.append(rivals[number][0])
        elif previous := (await read_page(store, names[-1])).previous:
            names.append(previous)
    return names[::-1]
