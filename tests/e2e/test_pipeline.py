"""From a file to exported figures, through the real functions."""

import base64
import json
import time

import pytest

from tests.support.figures import expected_rows, exported_rows, fleet_reports
from tests.support.webhook import LoopbackWebhook


def as_csv(reports):
    rows = [json.loads(report.event().body) for report in reports]
    lines = [rows[0].keys(), *(map(str, row.values()) for row in rows)]
    return "".join(",".join(line) + "\n" for line in lines)


def test_a_table_sent_twice_counts_once(stack):
    reports = fleet_reports(homes=3, minutes=90)
    path = stack.write("readings.csv", as_csv(reports) + "home-1,hall,motion,yesterday,on\n")
    stack("send", path)
    stack("send", path)
    stack("run", "--until-idle", "--timeout", 120)
    assert exported_rows(stack) == expected_rows(reports)
    assert {line["lag_events"] for line in stack("status", "--json").json} == {0}
    letters = stack("dlq", "list", "--json").json
    assert sorted(letter["consumer"] for letter in letters) == ["aggregates"] * 2 + ["router"] * 2
    assert all(b"yesterday" in base64.b64decode(letter["body_base64"]) for letter in letters)
    assert len(stack("tail", "dead-letters", "--json").json) == 4


@pytest.mark.slow
def test_an_alarm_that_is_sent_twice_reaches_the_webhook_once(stack):
    smoke = {"home_id": "h", "sensor_id": "s", "sensor_type": "smoke", "value": "detected"}
    path = stack.write("smoke.jsonl", [smoke | {"timestamp": time.time()}] * 2)
    with LoopbackWebhook() as webhook:
        stack("send", path)
        stack("run", "--until-idle", "--timeout", 120, env={"HOMEWATCH_ALARM_WEBHOOK": webhook.url})
    [call], [event] = webhook.calls, stack("tail", "alarms", "--json").json
    alarm = json.loads(base64.b64decode(event["body_base64"]))
    assert call.headers["Idempotency-Key"] == call.json["alarm_id"] == alarm["alarm_id"]
