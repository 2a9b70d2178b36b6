"""A scriptable webhook on loopback.

with LoopbackWebhook(lambda call: 503 if call.number < 3 else 200) as hook:
    ...  # post to hook.url; set hook.answer at any time
    assert [call.json["alarm_id"] for call in hook.accepted] == [...]
"""

import json
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Answer:
    status: int | None = 200
    """`None` hangs up with no answer."""
    headers: dict = field(default_factory=dict)
    delay_seconds: float = 0
    body: bytes = b""


@dataclass
class Call:
    number: int
    path: str
    headers: Message
    body: bytes
    status: int | None = None

    @property
    def json(self):
        return json.loads(self.body)


class LoopbackWebhook:
    """`answer` is a status, an `Answer`, or a function from a `Call` to one of those."""

    def __init__(self, answer=200, *, port=0):
        self.answer = answer
        self.calls = []
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._sockets = set()
        self._server = _Server(("127.0.0.1", port), _Handler)
        self._server.webhook = self
        self.port = self._server.server_port
        self.url = f"http://127.0.0.1:{self.port}/hook?code=secret-code"

    @property
    def accepted(self):
        return [call for call in self.calls if call.status and 200 <= call.status < 300]

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._server.shutdown()
        self._server.server_close()
        for connection in list(self._sockets):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _take(self, path, headers, body):
        with self._lock:
            call = Call(len(self.calls), path, headers, body)
            self.calls.append(call)
        answer = self.answer(call) if callable(self.answer) else self.answer
        answer = answer if isinstance(answer, Answer) else Answer(answer)
        call.status = answer.status
        self._stopping.wait(answer.delay_seconds)
        return answer


class _Server(ThreadingHTTPServer):
    request_queue_size = 512


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.webhook._sockets.add(self.connection)
        with suppress(ConnectionError):
            super().handle()
        self.server.webhook._sockets.discard(self.connection)

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        answer = self.server.webhook._take(self.path, self.headers, body)
        if answer.status is None:
            self.close_connection = True
            return
        self.send_response(answer.status)
        for name, value in {"Content-Length": len(answer.body), **answer.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(answer.body)

    def log_message(self, *_):
        pass
