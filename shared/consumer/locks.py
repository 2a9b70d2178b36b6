"""Coordination between the tasks of one process."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class PerLoop(Generic[T]):
    """An asyncio primitive that is made anew when its owner is used from another event loop."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make, self._value = make, make()
        self._loop: asyncio.AbstractEventLoop | None = None

    def get(self) -> T:
        if (loop := asyncio.get_running_loop()) is not self._loop:
            self._loop, self._value = loop, self._make()
        return self._value


class Floor:
    """Steps share the floor, but one that may kill the process has it alone."""

    def __init__(self) -> None:
        self._door = asyncio.Lock()
        self._empty = asyncio.Event()
        self._empty.set()
        self._present = 0

    @asynccontextmanager
    async def enter(self, *, alone: bool) -> AsyncIterator[None]:
        async with self._door:
            if alone:
                await self._empty.wait()
                yield
                return
            self._present += 1
            self._empty.clear()
        try:
            yield
        finally:
            self._present -= 1
            if not self._present:
                self._empty.set()


async def finish_all(work: Iterable[Awaitable[T]]) -> list[T]:
    """Like `gather`, but an error is raised only once everything else has finished."""
    results = []
    for result in await asyncio.gather(*work, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results


async def all_or_first_error(work: Iterable[Coroutine[Any, Any, None]]) -> None:
    """The first error ends the rest. Before 3.13, a `TaskGroup` that fails can lose a cancel."""
    tasks = list(map(asyncio.create_task, work))
    try:
        if tasks:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
        ended = [task for task in tasks if task.done()]
    finally:
        if running := [task for task in tasks if task.cancel()]:
            await asyncio.gather(*running, return_exceptions=True)
        for task in tasks:
            if task.done() and not task.cancelled():
                task.exception()  # Or the loop would log each error that is not raised.
    for task in ended:
        task.result()
