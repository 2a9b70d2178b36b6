"""The real exporters, against an ingestion endpoint on loopback."""

import asyncio
import json
import logging
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from shared.cloud import telemetry
from shared.cloud.telemetry import (
    AUTHENTICATION_SETTING,
    CONNECTION_SETTING,
    Telemetry,
    start_telemetry,
)
from shared.consumer.ports import Outgoing
from shared.embedded.app import installed_folder, load_app
from shared.settings import SettingError

KEY = "InstrumentationKey=12345678-1234-4234-8234-123456789abc"
TRACE_ID, SPAN_ID = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
WAIT_SECONDS = 60

log = logging.getLogger("shared.consumer.example")


class Ingestion(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Track)
        self.envelopes, self.authorizations = [], []
        self.called, self.answering = threading.Event(), threading.Event()
        self.answering.set()
        self.environ = {
            CONNECTION_SETTING: f"{KEY};IngestionEndpoint=http://127.0.0.1:{self.server_port}/"
        }

    def of(self, kind):
        return [e for e in self.envelopes if e["data"]["baseType"] == kind]

    def data(self, kind):
        return [envelope["data"]["baseData"] for envelope in self.of(kind)]

    def sums(self, label):
        sums = Counter()
        for data in self.data("MetricData"):
            for point in data["metrics"]:
                sums[point["name"], data["properties"].get(label)] += point["value"]
        return sums


class _Track(BaseHTTPRequestHandler):
    def do_POST(self):
        envelopes = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.envelopes += envelopes
        self.server.authorizations.append(self.headers["Authorization"])
        self.server.called.set()
        self.server.answering.wait()
        accepted = {"itemsReceived": len(envelopes), "itemsAccepted": len(envelopes), "errors": []}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(accepted).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def _quick_and_tidy(monkeypatch, tmp_path):
    for name in ("LOGS", "COUNTS", "GAUGES"):
        monkeypatch.setattr(telemetry, f"{name}_EVERY_SECONDS", 0.01)
    monkeypatch.setattr(telemetry, "CLOSE_SECONDS", WAIT_SECONDS)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))  # The exporters spool there.
    yield
    close_telemetry()


def close_telemetry():
    for handler in list(logging.getLogger("shared").handlers):
        if isinstance(handler, Telemetry):
            handler.close()


@pytest.fixture
def ingestion():
    with Ingestion() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.answering.set()
        server.shutdown()


@pytest.fixture(params=[False, True], ids=["opencensus", "opentelemetry"])
def start(request, ingestion):
    return lambda **more: start_telemetry(ingestion.environ | more, open_telemetry=request.param)


def chained_error(cause_text):
    try:
        try:
            raise ConnectionResetError(cause_text)
        except OSError as error:
            raise RuntimeError("the webhook failed") from error
    except RuntimeError as error:
        return error


def test_no_exporter_is_imported_until_there_is_something_to_send():
    code = f"""
import sys
from shared.cloud.telemetry import start_telemetry
print(type(start_telemetry({{}}, open_telemetry=False)).__name__)
setting = "{KEY};IngestionEndpoint=http://127.0.0.1:9"
print(type(start_telemetry({{"{CONNECTION_SETTING}": setting}}, open_telemetry=True)).__name__)
print([name for name in sys.modules if name.startswith(("opencensus", "opentelemetry", "azure."))])
"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.split() == ["NoMetrics", "Telemetry", "[]"]


def test_a_failure_arrives_once_with_its_position_body_trace_and_causes(start, ingestion):
    metrics = start(WEBSITE_SITE_NAME="func-test")
    dimensions = {
        "partition": "3",
        "sequence_number": 0,
        "body": b"\x1f\x8b%s",
        "traceparent": f"00-{TRACE_ID}-{SPAN_ID}-01",
    }
    error = chained_error("reset by peer")
    log.error("%d%% failed", 100, exc_info=error, extra={"custom_dimensions": dimensions})
    metrics.close()

    (envelope,) = ingestion.envelopes
    assert envelope["tags"]["ai.cloud.role"] == "func-test"
    assert envelope["tags"]["ai.operation.id"] == TRACE_ID
    assert envelope["tags"]["ai.operation.parentId"] == SPAN_ID
    (data,) = ingestion.data("ExceptionData")
    assert data["severityLevel"] == 3
    wanted = {
        "logger": log.name,
        "partition": "3",
        "sequence_number": "0",
        "body": "\x1f\\x8b%s",
        "error_chain": "RuntimeError: the webhook failed\nConnectionResetError: reset by peer",
    }
    assert {name: data["properties"][name] for name in wanted} == wanted
    (details,) = data["exceptions"]
    assert (details["typeName"], details["message"]) == ("RuntimeError", "100% failed")
    assert "raise ConnectionResetError(cause_text)" in details["stack"]


@pytest.mark.parametrize("mode", ["ApplicationInsights", "OpenTelemetry"])
def test_the_app_reports_a_bad_reading_and_what_the_alerts_watch(ingestion, tmp_path, mode):
    settings = {"HOMEWATCH_DATA": str(tmp_path), "AzureFunctionsJobHost__telemetryMode": mode}
    homewatch = load_app(installed_folder(), environ=ingestion.environ | settings).homewatch
    bad = Outgoing(b"not json", properties={"traceparent": f"00-{TRACE_ID}-{SPAN_ID}-01"})

    async def scenario():
        await homewatch.hub("telemetry").send([bad], partition="3")
        (event,) = await homewatch.hub("telemetry").read("3", group="router", start=0, limit=1)
        await homewatch.runtime.process("aggregates", "3", [event])
        await homewatch.upkeep()
        await homewatch.close()

    asyncio.run(scenario())
    close_telemetry()

    (envelope,) = [
        envelope
        for envelope in ingestion.of("ExceptionData")
        if envelope["data"]["baseData"]["properties"]["consumer"] == "aggregates"
    ]
    logged = envelope["data"]["baseData"]["properties"]
    assert (logged["partition"], logged["sequence_number"]) == ("3", "0")
    assert logged["body"] == "not json"
    assert envelope["tags"]["ai.operation.id"] == TRACE_ID
    assert ("otel" in envelope["tags"]["ai.internal.sdkVersion"]) == (mode == "OpenTelemetry")
    assert ingestion.sums("outcome")["homewatch.events", "dead_lettered"] >= 1
    for gauge in ("lag_seconds", "lag_events", "breaker_open", "stopped"):
        reported = {who for name, who in ingestion.sums("consumer") if name == f"homewatch.{gauge}"}
        assert reported == set(homewatch.runtime.consumers)
    values = [point["value"] for data in ingestion.data("MetricData") for point in data["metrics"]]
    assert not any(isinstance(value, bool) for value in values)


def test_huge_texts_are_clipped_and_every_cause_survives(start, ingestion):
    metrics = start()
    huge = "x" * 1_000_000
    log.error(huge, exc_info=chained_error(huge), extra={"custom_dimensions": {"body": huge}})
    metrics.close()

    (data,) = ingestion.data("ExceptionData")
    assert len(json.dumps(data)) < 10_000
    for text in (data["exceptions"][0]["stack"], data["properties"]["error_chain"]):
        assert "ConnectionResetError: xxx" in text
        assert "RuntimeError: the webhook failed" in text


def test_counts_are_sent_as_increases_and_a_gauge_is_not_repeated(start, ingestion):
    metrics = start()
    metrics.gauge("lag_seconds", 1.5, {"consumer": "router", "partition": "0"})
    metrics.count("events", 2_000, {"consumer": "router", "outcome": "handled"})
    assert ingestion.called.wait(WAIT_SECONDS)
    for _ in range(500):
        metrics.count("events", 2, {"outcome": "handled", "consumer": "router"})
    metrics.count("events", 1, {"consumer": "router", "outcome": "dead_lettered"})
    metrics.count("retries", 4, {})
    metrics.close()

    assert ingestion.sums("outcome") == {
        ("homewatch.events", "handled"): 3_000,
        ("homewatch.events", "dead_lettered"): 1,
        ("homewatch.lag_seconds", None): 1.5,
        ("homewatch.retries", None): 4,
    }


def test_an_endpoint_that_hangs_holds_up_nobody_and_dropped_logs_are_counted(
    start, ingestion, monkeypatch
):
    monkeypatch.setattr(telemetry, "MAX_WAITING_LOGS", 10)
    ingestion.answering.clear()
    metrics = start()
    log.warning("first")
    assert ingestion.called.wait(WAIT_SECONDS)
    for _ in range(100):
        log.warning("during")
        metrics.count("events", 1, {"outcome": "handled"})
    assert len(ingestion.envelopes) == 1
    ingestion.answering.set()
    metrics.close()

    assert len(ingestion.of("MessageData")) == 11
    assert ingestion.sums("level") == {
        ("homewatch.events", None): 100,
        ("homewatch.logs_dropped", "WARNING"): 90,
    }


@pytest.mark.parametrize(
    ("host", "to_the_root_logger"), [({"FUNCTIONS_WORKER_DIRECTORY": "/w"}, 0), ({}, 1)]
)
def test_under_a_functions_host_nothing_also_reaches_the_worker_s_handler(
    start, ingestion, host, to_the_root_logger, monkeypatch
):
    seen = []
    worker = logging.Handler()
    worker.emit = lambda record: seen.append(record.name)
    monkeypatch.setattr(logging.root, "handlers", [worker])
    start(**host)
    metrics = start(**host)
    log.warning("once")
    metrics.close()

    assert [data["message"] for data in ingestion.data("MessageData")] == ["once"]
    assert seen.count(log.name) == to_the_root_logger


def test_the_managed_identity_signs_what_is_sent(ingestion, monkeypatch):
    def credential(client_id):
        return SimpleNamespace(get_token=lambda scope: SimpleNamespace(token=f"of-{client_id}"))

    monkeypatch.setattr("azure.identity.ManagedIdentityCredential", credential)
    identity = {AUTHENTICATION_SETTING: "ClientId=app;Authorization=AAD"}
    metrics = start_telemetry(ingestion.environ | identity, open_telemetry=False)
    log.warning("signed")
    metrics.count("retries", 1, {"consumer": "notifier"})
    metrics.close()

    assert ingestion.authorizations == ["Bearer of-app"] * 2


def test_an_exporter_that_cannot_start_gives_the_logs_back_to_the_host(
    ingestion, monkeypatch, caplog
):
    monkeypatch.setitem(sys.modules, "shared.cloud.open_census", None)
    host = {"FUNCTIONS_WORKER_DIRECTORY": "/w"}
    metrics = start_telemetry(ingestion.environ | host, open_telemetry=False)
    metrics.count("retries", 1, {})
    metrics._sender.join(WAIT_SECONDS)

    assert "Telemetry could not start" in caplog.text
    assert logging.getLogger("shared").propagate


def test_sending_goes_on_after_the_exporter_raised():
    failed, sent = threading.Event(), []

    def send_metrics(counts, _gauges):
        if not failed.is_set():
            failed.set()
            raise OSError("the spool's disk is full")
        sent.extend(counts.values())

    metrics = Telemetry(lambda: SimpleNamespace(send_metrics=send_metrics, close=lambda: None))
    metrics.count("retries", 1, {})
    assert failed.wait(WAIT_SECONDS)
    metrics.count("retries", 2, {})
    metrics.close()

    assert sent == [2]


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        (CONNECTION_SETTING, "12345678-1234-4234-8234-123456789abc"),
        (CONNECTION_SETTING, "InstrumentationKey=private"),
        (CONNECTION_SETTING, f"{KEY};"),
        (AUTHENTICATION_SETTING, "ClientId=private"),
    ],
)
def test_a_wrong_setting_is_named_and_not_repeated(setting, value):
    with pytest.raises(SettingError, match=setting) as raised:
        start_telemetry({CONNECTION_SETTING: KEY, setting: value}, open_telemetry=False)
    assert value not in str(raised.value)
