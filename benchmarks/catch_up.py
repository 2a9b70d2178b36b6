"""How fast one partition is caught up through the real Event Hubs SDK.

Run from the checkout: python -m benchmarks.catch_up

The broker is the tests' own, on loopback and in another process, so the figure is the limit of the
client. On Azure a Standard partition also gives out no more than about 2 MB a second.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import time

from shared.cloud.connections import hub_connection
from shared.cloud.hub import AzureHub
from shared.consumer.ports import Outgoing
from tests.broker.server import connection_string

PARTITION_EVENTS_PER_SECOND = 625  # 100,000 homes of six sensors, on 16 partitions.


def reading(number: int) -> Outgoing:
    home_id = f"home-{number % 6_250:06}"
    body = {
        "home_id": home_id,
        "sensor_id": "front",
        "sensor_type": "door",
        "timestamp": "2026-03-01T10:15:30.25Z",
        "value": "open",
    }
    return Outgoing(json.dumps(body).encode(), home_id)


async def measure(port: int, events: int, step: int) -> dict[str, float]:
    hub = AzureHub(hub_connection({"Hub": connection_string(port)}, "Hub"), "telemetry")
    await hub.send([reading(number) for number in range(events)], partition="0")
    await hub.close()  # Connecting counts.
    began, began_cpu, start = time.perf_counter(), time.process_time(), 0
    while batch := await hub.read("0", group="catchup", start=start, limit=step):
        if [event.sequence_number for event in batch] != list(range(start, start + len(batch))):
            raise RuntimeError(f"the read from {start} left events out")
        start += len(batch)
    seconds, cpu_seconds = time.perf_counter() - began, time.process_time() - began_cpu
    await hub.close()
    return {
        "events": start,
        "events_per_second": round(start / seconds),
        "events_per_cpu_second": round(start / cpu_seconds),
        "times_a_partitions_rate": round(start / seconds / PARTITION_EVENTS_PER_SECOND, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--events", type=int, default=50_000)
    parser.add_argument("--step", type=int, default=2_000, help="events in each read")
    options = parser.parse_args()
    command = [sys.executable, "-m", "tests.broker", "0", "telemetry:1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as broker:
        try:
            assert broker.stdout is not None
            port = int(broker.stdout.readline())
            print(json.dumps(asyncio.run(measure(port, options.events, options.step))))
        finally:
            broker.terminate()


if __name__ == "__main__":
    main()
