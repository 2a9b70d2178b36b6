"""Decoding events and choosing what a handler gets of them."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct, structs

from shared.consumer.cursor import Outcome, Waiting
from shared.consumer.errors import BadEvent
from shared.consumer.keys import digest
from shared.consumer.ports import Event
from shared.consumer.scope import Scope

_DEVICE_ID = "iothub-connection-device-id"

Readable = Event | BadEvent
"""An event whose body is ready for the consumer's decoder, or why it cannot be made so."""


class Item(Struct, gc=False):
    """One value that a handler is to be given."""

    index: int
    value: Any
    key: str | None
    digest: bytes | None
    happened_at: float


class Unit(Struct):
    """One event during one step."""

    waiting: Waiting
    items: Sequence[Item]
    flaw: Exception | None = None
    """What decoding or choosing raised. If that is `BadEvent`, the items are the good part."""
    outcome: Outcome | None = None
    cause: BaseException | None = None

    @property
    def is_doomed(self) -> bool:
        return isinstance(self.flaw, BadEvent) and not self.items


class Scan(Struct):
    """Many events decoded at once, with no object made for each."""

    values: list[Any]
    sources: list[Event]
    flaws: dict[int, Exception]
    """By sequence number."""


async def make_readable(scope: Scope, events: Sequence[Event]) -> Sequence[Readable]:
    """Turn bodies that were written under a registered schema into JSON."""
    schemas = scope.world.schemas
    if schemas is None or not scope.consumer.decodes or not any(e.content_type for e in events):
        return events
    readable: list[Readable] = list(events)
    for index, event in enumerate(events):
        if event.content_type:
            try:
                body = await schemas.to_json(event, scope.consumer.avro_schema)
                readable[index] = event if body is event.body else structs.replace(event, body=body)
            except BadEvent as error:
                readable[index] = error
    return readable


def scan(scope: Scope, events: Sequence[Event], readable: Sequence[Readable]) -> Scan:
    decode = scope.consumer.decode
    values: list[Any] = []
    sources: list[Event] = []
    flaws: dict[int, Exception] = {}
    for event, ready in zip(events, readable, strict=True):
        try:
            if isinstance(ready, BadEvent):
                raise ready
            found = decode(ready)
        except Exception as error:
            found = _bare(error).keep if isinstance(error, BadEvent) else ()
            flaws[event.sequence_number] = error
        for value in found:
            values.append(value)
            sources.append(event)
    return Scan(values, sources, flaws)


def choose(scope: Scope, found: Scan) -> Scan | None:
    """The values that the handler takes, or `None` if its filter raised on one of them."""
    when = scope.handler.when
    if when is None:
        return found
    try:
        chosen = [index for index, value in enumerate(found.values) if when(value)]
    except Exception:
        return None
    return Scan([found.values[i] for i in chosen], [found.sources[i] for i in chosen], found.flaws)


def open_unit(scope: Scope, waiting: Waiting, readable: Readable) -> Unit:
    """Decode one event. An error in a user's own function stays with that event."""
    handler, consumer, event = scope.handler, scope.consumer, waiting.event
    flaw, items = None, []
    waiting.order_key = waiting.order_key or event.key or default_order_key(event)
    try:
        try:
            if isinstance(readable, BadEvent):
                raise readable
            values = consumer.decode(readable)
        except BadEvent as error:
            flaw, values = _bare(error), error.keep
        if consumer.order_key and values and (named := _text(consumer.order_key(values[0]))):
            waiting.order_key = named
        for index, value in enumerate(values):
            if index >= waiting.values_done and (handler.when is None or handler.when(value)):
                key = handler.idempotency_key(value) if handler.idempotency_key else None
                key = key or None if type(key) is str else _text(key)
                at = handler.happened_at(value) if handler.happened_at else event.enqueued_at
                items.append(Item(index, value, key, digest(key) if key else None, at))
    except Exception as error:
        return Unit(waiting, (), error)
    return Unit(waiting, tuple(items), flaw)  # The garbage collector looks at such a tuple once.


def default_order_key(event: Event) -> str:
    return event.key or str((event.system_properties or {}).get(_DEVICE_ID, ""))


def _bare(error: BadEvent) -> BadEvent:
    """Its frames say nothing of the event, and in a flood they swamp the garbage collector."""
    if error.__suppress_context__:
        error.__context__ = None
    return error.with_traceback(None)


def _text(key: object) -> str | None:
    return None if key is None else str(key) or None
