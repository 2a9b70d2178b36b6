"""Calling a handler: the timeout, the staged output, the retries, and the breaker's probe."""

import asyncio
import inspect
from collections import Counter
from collections.abc import Callable
from typing import Any

from shared.consumer.delivery import Delivery, Output
from shared.consumer.errors import BadEvent, StoredDataError, Unavailable, describe
from shared.consumer.policy import MAX_WAIT_SECONDS
from shared.consumer.ports import ANY_VERSION, Outgoing
from shared.consumer.scope import Budget, Scope

Arguments = Callable[[int], tuple[Any, Output]]
"""Gives the handler's arguments afresh for each attempt, which it is told the number of."""


class Failure(Exception):
    """A round of attempts that did not succeed. With no `error`, no call could be made."""

    def __init__(self, error: Exception | None, attempts: int, started_at: float) -> None:
        self.error, self.attempts, self.started_at = error, attempts, started_at
        self.alone = False
        """No other call succeeded meanwhile."""


class Caller:
    """The calls of one step."""

    def __init__(self, scope: Scope, budget: Budget, holds_lease: Callable[[], bool]) -> None:
        self.scope = scope
        self.probing = scope.breaker.is_open
        self.halted = False
        self.counts: Counter[str] = Counter()
        self._budget, self._holds_lease = budget, holds_lease
        self._loop = asyncio.get_running_loop()
        self._has_probe = False
        self._running: dict[asyncio.Timeout, float] = {}
        """Calls and their deadlines, earliest first. A timer for each would cost more than it."""
        self._timer: asyncio.TimerHandle | None = None
        self._is_async = inspect.iscoroutinefunction(scope.handler.function)
        self._timeout_seconds = (
            scope.handler.timeout_seconds or scope.policy.handler_timeout_seconds
        )

    def may_start(self) -> bool:
        return self._loop.time() < self._budget.start_by and self._may_call()

    def _may_call(self) -> bool:
        admitted = self.probing or not self.scope.breaker.is_open
        return admitted and not self.halted and self._holds_lease()

    async def round(self, arguments: Arguments, *, retries: bool = True) -> Output:
        """Call until one attempt succeeds and return its output, or raise `Failure`."""
        scope, breaker, retry = self.scope, self.scope.breaker, self.scope.policy.retry
        if self.probing and not self._has_probe:
            self._has_probe = await breaker.claim_probe()
            self.probing = breaker.is_open
            self.halted = self.probing and not self._has_probe
        started_at, successes = scope.world.clock(), breaker.successes
        now = self._loop.time()
        deadline = now + retry.deadline_seconds
        failure, attempt, called_at = None, 0, started_at
        while self._may_call():
            attempt += 1
            values, output = arguments(attempt)
            try:
                await self._call(values, output, now + self._timeout_seconds)
            except Exception as error:
                failure = Failure(error, attempt, started_at)
            else:
                breaker.note_success(called_at)
                if self.probing:
                    await breaker.close()
                    self.probing = False
                return output
            if isinstance(failure.error, BadEvent | StoredDataError):
                raise failure
            asked_seconds = getattr(failure.error, "retry_after_seconds", None) or 0.0
            wait_seconds = max(retry.wait_seconds(attempt, scope.world.random), asked_seconds)
            latest = min(deadline, self._budget.end_by - self._timeout_seconds)
            no_time = wait_seconds > MAX_WAIT_SECONDS or self._loop.time() + wait_seconds > latest
            if self.probing or no_time or not retries or attempt >= retry.attempts:
                self.halted |= self.probing
                if asked_seconds and (no_time or self.probing):
                    await breaker.open(describe(failure.error or failure), asked_seconds)
                break
            self.counts["retries"] += 1
            await asyncio.sleep(wait_seconds)
            called_at, now = scope.world.clock(), self._loop.time()
        failure = failure or Failure(None, 0, started_at)
        failure.alone = breaker.successes == successes
        raise failure

    async def _call(self, values: Any, output: Output, own_limit: float) -> None:
        function, timeout, returned = self.scope.handler.function, asyncio.Timeout(None), False
        self._running[timeout] = limit = min(own_limit, self._budget.end_by)
        if self._timer is None:
            self._timer = self._loop.call_at(limit, self._expire, limit)
        try:
            async with timeout:
                if self._is_async:
                    await function(values, output)
                else:
                    threads = self.scope.world.threads
                    result = await self._loop.run_in_executor(threads, function, values, output)
                    if inspect.isawaitable(result):
                        await result
                returned = True
                if output._blobs or output._events:
                    await self._write(output)
        except TimeoutError as error:
            if not timeout.expired():
                raise
            if returned:
                raise Unavailable("the handler's output could not be written in time") from error
            if own_limit > self._budget.end_by:
                raise Unavailable("the function's time ran out during the call") from None
            raise TimeoutError(f"no result within {self._timeout_seconds:g} s") from None
        finally:
            del self._running[timeout]

    def _expire(self, due: float) -> None:
        self._timer = None
        for timeout, limit in self._running.items():
            if limit > due:
                self._timer = self._loop.call_at(limit, self._expire, limit)
                return
            if timeout.when() is None:
                timeout.reschedule(due)

    async def _write(self, output: Output) -> None:
        world = self.scope.world
        for name, data in output._blobs:
            await world.store.put(name, data, etag=ANY_VERSION)
        trace = output.trace_headers if isinstance(output, Delivery) else {}
        by_hub: dict[str, list[Outgoing]] = {}
        for hub, event in output._events:
            event.properties = (trace | (event.properties or {})) or None
            by_hub.setdefault(hub, []).append(event)
        for hub, events in by_hub.items():
            await world.hub(hub).send(events)
