"""Event Hubs clients with a deadline. All use of the SDK's private parts is in this file.

As shipped, a client is not thread-safe, opens a connection for each question about a hub, and can
wait for ever at several points. So each lives in a thread of its own, its *lane*, and a call that
overruns has its sockets cut.
"""

import asyncio
import queue
import socket
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from contextlib import suppress
from datetime import datetime
from typing import Any, TypeVar

from azure.eventhub import EventData, EventHubConsumerClient, EventHubProducerClient
from azure.eventhub._transport._pyamqp_transport import PyamqpTransport

from shared.cloud.connections import HubConnection

T = TypeVar("T")
Client = TypeVar("Client", EventHubConsumerClient, EventHubProducerClient)


class Wires(PyamqpTransport):
    """Stands between one client and the AMQP connections that it opens."""

    def __init__(self) -> None:
        self._opened: list[Any] = []
        self._management: Any = None
        self.is_cut = False

    def create_mgmt_client(self, *args: Any, **options: Any) -> Any:  # type: ignore[override]
        if self._management is None or self.is_cut:
            self._management = self._track(super().create_mgmt_client(*args, **options))
            self._management.close = lambda: None  # The SDK would, after each question.
        return self._management

    def create_send_client(self, **options: Any) -> Any:  # type: ignore[override]
        return self._track(super().create_send_client(**options))

    def create_receive_client(self, **options: Any) -> Any:  # type: ignore[override]
        # The keep-alive thread would read the same socket as the lane, with no lock around both.
        options["keep_alive_interval"] = 0
        return self._track(super().create_receive_client(**options))

    def cut(self) -> None:
        """From any thread: fail whatever the client waits for, and let it connect no more."""
        self.is_cut = True
        for client in list(self._opened):
            with suppress(AttributeError, OSError):  # Not connected yet, or no longer.
                client._connection._transport.sock.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        for client in self._opened:
            with suppress(Exception):
                type(client).close(client)

    def _track(self, client: T) -> T:
        if self.is_cut:
            raise ConnectionAbortedError("the call was given up")
        self._opened = [*(old for old in self._opened if old._connection), client]
        return client


class Line:
    """What a lane keeps from one call to the next. It is dropped when a call fails."""

    def __init__(self, connection: HubConnection, hub: str) -> None:
        self.wires = Wires()
        self.receiver: Receiver | None = None
        self._connection = connection
        self._hub = hub
        self._clients: dict[type, Any] = {}

    def producer(self) -> EventHubProducerClient:
        # The socket's timeout also bounds a whole write; the default of 0.2 s fails a full batch.
        return self._client(EventHubProducerClient, socket_timeout=30)

    def receive(self, group: str, partition: str, start: int | datetime) -> "Receiver":
        """Start anew, at a sequence number or after a time. It shuts no other reader out."""
        self.wires.close()
        # The socket's timeout is also how long a pull lingers after the last event.
        client = self._client(EventHubConsumerClient, consumer_group=group, socket_timeout=0.05)
        self.receiver = Receiver(client, group, partition, start)
        return self.receiver

    def _client(self, kind: type[Client], **options: Any) -> Client:
        if kind not in self._clients:
            client = new_client(kind, self._connection, self._hub, retry_total=0, **options)
            client._config.backoff_factor = 0  # It sleeps even when it will not try again.
            client._amqp_transport = self.wires
            self._clients[kind] = client
        found: Client = self._clients[kind]
        return found


class Receiver:
    """Pulls from one partition. The public `receive` spins while it connects, and hides errors."""

    def __init__(
        self, client: EventHubConsumerClient, group: str, partition: str, start: int | datetime
    ) -> None:
        self._arrived: list[EventData] = []
        self._link = client._create_consumer(
            group,
            partition,
            start,
            self._arrived.extend,  # type: ignore[arg-type]
            event_position_inclusive=isinstance(start, int),
            prefetch=500,
        )

    @property
    def is_attached(self) -> bool:
        return self._link.handler_ready

    def pull(self) -> list[EventData]:
        """What has arrived, after a short wait at most."""
        self._link.receive(batch=True, max_batch_size=1_000_000)
        arrived, self._arrived[:] = self._arrived[:], []
        return arrived


def new_client(kind: type[Client], connection: HubConnection, hub: str, **options: Any) -> Client:
    if connection.credential:
        return kind(connection.namespace, hub, credential=connection.credential(), **options)
    return kind.from_connection_string(
        connection.connection_string or "", eventhub_name=hub, **options
    )


class _Call:
    def __init__(self, work: Callable[[Line], Any]) -> None:
        self.work = work
        self.future: Future[Any] = Future()
        self.line: Line | None = None


class Lanes:
    """Runs the calls of one name in turn, on one line, which is closed once it has been idle."""

    def __init__(self, connection: HubConnection, hub: str, *, idle_seconds: float) -> None:
        self._new_line = lambda: Line(connection, hub)
        self._idle_seconds = idle_seconds
        self._lock = threading.Lock()
        self._queues: dict[Hashable, queue.SimpleQueue[_Call | None]] = {}
        self._ends: set[Future[None]] = set()

    async def run(self, name: Hashable, work: Callable[[Line], T]) -> T:
        """Cancelling this, as a timeout does, ends the work too."""
        call = _Call(work)
        with self._lock:
            calls = self._queues.get(name) or self._start(name)
            calls.put(call)
        try:
            result: T = await asyncio.wrap_future(call.future)
        except asyncio.CancelledError:
            with self._lock:
                if not call.future.cancel() and call.line:
                    call.line.wires.cut()
                    self._retire(name, calls)  # A name lookup, say, cannot be cut short.
            raise
        return result

    async def close(self) -> None:
        with self._lock:
            for name, calls in list(self._queues.items()):
                self._retire(name, calls)
            ends = [asyncio.wrap_future(end) for end in self._ends]
        if ends:
            await asyncio.wait(ends, timeout=2)

    def _start(self, name: Hashable) -> "queue.SimpleQueue[_Call | None]":
        calls = self._queues[name] = queue.SimpleQueue()
        end: Future[None] = Future()
        self._ends.add(end)
        # A daemon, so that a call that never returns cannot keep the process from ending.
        threading.Thread(
            target=self._serve, args=(name, calls, end), name=f"hub {name}", daemon=True
        ).start()
        return calls

    def _retire(self, name: Hashable, calls: "queue.SimpleQueue[_Call | None]") -> None:
        if self._queues.get(name) is calls:
            del self._queues[name]
            calls.put(None)

    def _serve(
        self, name: Hashable, calls: "queue.SimpleQueue[_Call | None]", end: "Future[None]"
    ) -> None:
        line = self._new_line()
        while True:
            try:
                call = calls.get(timeout=self._idle_seconds)
            except queue.Empty:
                with self._lock:
                    self._retire(name, calls)
                continue
            if call is None:
                break
            if not self._perform(call, line):
                line.wires.close()
                line = self._new_line()
        line.wires.close()
        with self._lock:
            self._ends.discard(end)
        end.set_result(None)

    def _perform(self, call: _Call, line: Line) -> bool:
        """Whether the line can serve again."""
        with self._lock:
            if not call.future.set_running_or_notify_cancel():
                return True
            call.line = line
        result, failure = None, None
        try:
            result = call.work(line)
        except Exception as error:
            failure = error
        with self._lock:
            call.line = None
        if failure:
            call.future.set_exception(failure)
        else:
            call.future.set_result(result)
        return failure is None and not line.wires.is_cut
