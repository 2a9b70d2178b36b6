import json

import pytest

from shared.cloud.host_settings import HostSettings, read_host_settings
from shared.settings import SettingError

OVERRIDE = "AzureFunctionsJobHost__"


def read(folder, document, **environ):
    (folder / "host.json").write_text(json.dumps(document))
    return read_host_settings(folder, environ)


def event_hubs(**options):
    return {"extensions": {"eventHubs": options}}


def test_with_no_file_the_hosts_defaults_apply(tmp_path):
    assert read_host_settings(tmp_path, {}) == HostSettings()


def test_each_setting_is_read_in_any_letter_case(tmp_path):
    document = {
        "FUNCTIONTIMEOUT": "1.02:03:04",
        "telemetryMode": "opentelemetry",
        "Extensions": {
            "http": {"routePrefix": ""},
            "eventhubs": {
                "MaxEventBatchSize": "50",
                "minEventBatchSize": 10,
                "maxWaitTime": "00:00:01.250",
                "batchCheckpointFrequency": 7,
                "enableCheckpointing": False,
                "initialOffsetOptions": {
                    "type": "FromEnqueuedTime",
                    "enqueuedTimeUtc": "1970-01-01T01:00",
                },
            },
        },
    }
    host = read(tmp_path, document)
    assert (host.function_timeout_seconds, host.max_wait_seconds) == (93_784, 1.25)
    assert (host.min_batch_size, host.max_batch_size, host.checkpoint_frequency) == (10, 50, 7)
    assert (host.open_telemetry, host.checkpointing, host.route_prefix) == (True, False, "")
    assert (host.start_position, host.start_enqueued_at) == ("fromEnqueuedTime", 3_600)


def test_the_environment_overrides_the_file(tmp_path):
    environ = {
        f"{OVERRIDE}extensions__eventHubs__maxEventBatchSize".upper(): "5",
        "AzureFunctionsJobHost:functionTimeout": "-1",
    }
    host = read(tmp_path, event_hubs(maxEventBatchSize=9), **environ)
    assert (host.max_batch_size, host.function_timeout_seconds) == (5, None)


def test_a_file_with_a_bom_comments_and_trailing_commas_reads_like_a_clean_one(tmp_path):
    text = '{ // note\r\n "extensions": {"http": {"routePrefix": "a//b,}",},}, /* x */ }'
    (tmp_path / "host.json").write_text(text, encoding="utf-8-sig")
    expected = HostSettings(route_prefix="a//b,}", extension_keys=("http.routePrefix",))
    assert read_host_settings(tmp_path, {}) == expected


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (event_hubs(maxEventBatchSize=0), "maxEventBatchSize in host.json .* from 1 to"),
        (event_hubs(maxEventBatchSize=[1]), "maxEventBatchSize in host.json .* single value"),
        (event_hubs(minEventBatchSize=101), "minEventBatchSize .* from 1 to 100$"),
        (event_hubs(maxWaitTime=5), "maxWaitTime .* hh:mm:ss"),
        (event_hubs(maxWaitTime="00:10:01"), "maxWaitTime .* up to 00:10:00"),
        (event_hubs(initialOffsetOptions={"type": "end"}), "fromStart, fromEnd, fromEnqueuedTime"),
        (event_hubs(initialOffsetOptions={"type": "fromEnqueuedTime"}), "enqueuedTimeUtc .* ISO"),
        ({"functionTimeout": "00:00:00"}, "functionTimeout .* -1 for no limit"),
        ([], "must hold a JSON object"),
    ],
)
def test_a_wrong_value_names_its_setting_and_the_valid_values(tmp_path, document, message):
    with pytest.raises(SettingError, match=message):
        read(tmp_path, document)


def test_a_wrong_override_names_the_variable(tmp_path):
    with pytest.raises(SettingError, match=f"^{OVERRIDE}functionTimeout is not valid"):
        read(tmp_path, {}, **{f"{OVERRIDE}functionTimeout": "soon"})


@pytest.mark.parametrize(
    ("content", "message"), [(b"{\n/*\n*/ oops", "line 3"), ("{}".encode("utf-16"), "not UTF-8")]
)
def test_an_unreadable_file_names_the_cause(tmp_path, content, message):
    (tmp_path / "host.json").write_bytes(content)
    with pytest.raises(SettingError, match=message):
        read_host_settings(tmp_path, {})
