"""Calling a handler: the timeout, the staged output, the retries, and the breaker's probe."""

import asyncio
import inspect
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

from shared.consumer.delivery import Delivery, Output
from shared.consumer.errors import BadEvent, StoredDataError, Unavailable, describe
from shared.consumer.policy import MAX_WAIT_SECONDS
from shared.consumer.ports import ANY_VERSION, Outgoing
from shared.consumer.scope import Budget, Scope

Out = TypeVar("Out", bound=Output)


class Failure(Exception):
    """A round of attempts that did not succeed. With no `error`, no call could be made."""

    def __init__(self, error: Exception | None, attempts: int, started_at: float) -> None:
        self.error, self.attempts, self.started_at = error, attempts, started_at
        self.alone = False
        """No other call succeeded meanwhile."""


class Caller:
    """The calls of one step. What happens for each event is kept short: it sets the speed."""

    def __init__(self, scope: Scope, budget: Budget, holds_lease: Callable[[], bool]) -> None:
        self.scope = scope
        self.probing = scope.breaker.is_open
        self.probe_passed = False
        self.halted = False
        self.counts: Counter[str] = Counter()
        self._budget, self._holds_lease = budget, holds_lease
        self._loop = asyncio.get_running_loop()
        self._has_probe = False
        self._deadlines: dict[asyncio.Task[Any], float] = {}
        """Of the calls in flight, earliest first. One timer serves them all."""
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

    async def round(self, given: Any, output: Out, retries: bool = True) -> Out:
        """Call until one attempt succeeds and return its output, or raise `Failure`."""
        breaker, clock = self.scope.breaker, self.scope.world.clock
        if self.probing and not self._has_probe:
            self._has_probe = await breaker.claim_probe()
            self.probing = breaker.is_open
            self.halted = self.probing and not self._has_probe
        started_at = called_at = clock()
        successes, attempts, error = breaker.successes, 0, None
        while self._may_call():
            attempts += 1
            try:
                await self._call(given, output)
            except (BadEvent, StoredDataError) as raised:
                raise Failure(raised, attempts, started_at) from None
            except Exception as raised:
                error = raised
            else:
                breaker.note_success(called_at)
                self.probe_passed = self.probing
                return output
            if not await self._await_retry(error, attempts, started_at, retries):
                break
            output, called_at = output._for_retry(), clock()
        failure = Failure(error, attempts, started_at)
        failure.alone = breaker.successes == successes
        raise failure

    async def close_breaker(self) -> None:
        """Call once a success is noted. The store may hang, and the step be cancelled meanwhile."""
        if self.probe_passed:
            self.probe_passed = False
            await self.scope.breaker.close()
            self.probing = False

    async def _await_retry(
        self, error: Exception, attempts: int, started_at: float, retries: bool
    ) -> bool:
        """Wait until the next attempt is due, or say that the round is over."""
        world, retry = self.scope.world, self.scope.policy.retry
        asked_seconds = getattr(error, "retry_after_seconds", None) or 0.0
        wait_seconds = max(retry.wait_seconds(attempts, world.random), asked_seconds)
        no_time = wait_seconds > min(
            MAX_WAIT_SECONDS,
            started_at + retry.deadline_seconds - world.clock(),
            self._budget.end_by - self._timeout_seconds - self._loop.time(),
        )
        if self.probing or no_time or not retries or attempts >= retry.attempts:
            self.halted |= self.probing
            if asked_seconds and (no_time or self.probing):
                await self.scope.breaker.open(describe(error), asked_seconds)
            return False
        self.counts["retries"] += 1
        await asyncio.sleep(wait_seconds)
        return True

    async def _call(self, given: Any, output: Output) -> None:
        handler, task, returned = self.scope.handler, asyncio.current_task(self._loop), False
        assert task is not None
        own_limit, end_by = self._loop.time() + self._timeout_seconds, self._budget.end_by
        self._deadlines[task] = deadline = own_limit if own_limit < end_by else end_by
        if self._timer is None:
            self._timer = self._loop.call_at(deadline, self._cut_off, deadline)
        if handler.takes_batches:
            given = list(given)  # The handler may change its list, and be called again.
        try:
            if self._is_async:
                await handler.function(given, output)
            else:
                threads = self.scope.world.threads
                result = await self._loop.run_in_executor(threads, handler.function, given, output)
                if inspect.isawaitable(result):
                    await result
            returned = True
            if output._blobs or output._events:
                await self._write(output)
        except asyncio.CancelledError as error:
            timed_out = task not in self._deadlines
            if task.cancelling() > timed_out:
                raise
            if not timed_out:
                raise RuntimeError("the handler waited for something that was cancelled") from error
            if returned:
                raise Unavailable("the handler's output could not be written in time") from None
            if own_limit > end_by:
                raise Unavailable("the function's time ran out during the call") from None
            raise TimeoutError(f"no result within {self._timeout_seconds:g} s") from None
        finally:
            if self._deadlines.pop(task, None) is None:
                task.uncancel()

    def _cut_off(self, due: float) -> None:
        self._timer = None
        for task, deadline in list(self._deadlines.items()):
            if deadline > due:
                self._timer = self._loop.call_at(deadline, self._cut_off, deadline)
                return
            del self._deadlines[task]
            task.cancel()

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
