"""One runner a lane, and what a lease that was never given back says about its events.

A runner that dies leaves its lease behind. Once is ordinary. After twice in a row the step runs
with the process to itself, since a dying worker takes every partition's calls with it. If it dies
even so, its events run one by one, each named in the lease first, until one has killed it thrice.
"""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from shared.consumer.cursor import Cursor, Isolation, Lease
from shared.consumer.errors import Conflict, Unavailable
from shared.consumer.ledger import Ledger
from shared.consumer.scope import Scope

CRASHES_TO_ISOLATE = 2
CRASHES_TO_CONDEMN = 3


def is_held_by_another(cursor: Cursor, instance: str, now: float) -> bool:
    return cursor.lease is not None and cursor.lease.owner != instance and cursor.lease.until > now


def clear_lapsed(cursor: Cursor, instance: str) -> None:
    lease, cursor.lease = cursor.lease, None
    if lease is None or lease.owner == instance:
        return
    cursor.crashes += 1
    if lease.isolation == "alone":
        cursor.singles_left = lease.size
    elif lease.isolation == "single":
        cursor.culprit_crashes = cursor.culprit_crashes * (cursor.culprit == lease.target) + 1
        cursor.culprit = lease.target


def isolation(cursor: Cursor) -> Isolation:
    if cursor.singles_left:
        return "single"
    return "alone" if cursor.crashes >= CRASHES_TO_ISOLATE else "none"


def is_culprit(cursor: Cursor, sequence_number: int) -> bool:
    return cursor.culprit == sequence_number and cursor.culprit_crashes >= CRASHES_TO_CONDEMN


def note_survival(cursor: Cursor) -> None:
    cursor.crashes, cursor.culprit, cursor.culprit_crashes = 0, None, 0
    cursor.singles_left = max(cursor.singles_left - 1, 0)


class Tenure:
    """The lease of one step, taken only if it proves to be needed and renewed while it lasts."""

    def __init__(self, scope: Scope, ledger: Ledger, cursor: Cursor, size: int, first: int) -> None:
        self._scope, self._ledger, self._cursor = scope, ledger, cursor
        self._lease = Lease(scope.world.instance, 0.0, isolation(cursor), size, first)
        self._loop = asyncio.get_running_loop()
        self._safe_until = math.inf
        self._over = asyncio.Event()
        self._renewer: asyncio.Task[None] | None = None

    def holds(self) -> bool:
        return self._loop.time() < self._safe_until

    async def take(self) -> None:
        if self._renewer is None:
            await self._write()
            self._renewer = asyncio.create_task(self._renew())

    @asynccontextmanager
    async def lasting(self) -> AsyncIterator[None]:
        """On leaving, the lease is dropped from the cursor, for the caller to save."""
        try:
            yield
        finally:
            self._over.set()
            try:
                if self._renewer is not None:
                    await self._renewer
            finally:
                if self._cursor.lease is self._lease and self._ledger.cursor is self._cursor:
                    self._cursor.lease = None
                    self._ledger.dirty = self._ledger.urgent = True

    async def _write(self) -> None:
        seconds, asked_at = self._scope.policy.lease_seconds, self._loop.time()
        self._lease.until = self._scope.world.clock() + seconds
        self._cursor.lease = self._lease
        await self._ledger.save()
        # The rest allows for clocks that differ, and for a call that started just in time.
        self._safe_until = asked_at + seconds / 2

    async def _renew(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._scope.policy.lease_seconds / 4):
                    await self._over.wait()
            if self._over.is_set():
                return
            try:
                await self._write()
            except Unavailable:
                continue
            except Conflict:
                self._safe_until = -math.inf
                return
