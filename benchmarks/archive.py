"""What the archive costs: CPU, memory and requests for a fleet that reports every minute.

    python benchmarks/archive.py --homes 100000 --minutes 60

The clock is virtual and the blobs are files in a temporary folder, so that the process's memory is
the archive's own. A second process plays the aggregator. Needs Linux or macOS.
"""

import argparse
import asyncio
import json
import os
import resource
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

from shared.consumer import Event
from shared.consumer.errors import Conflict
from shared.consumer.ports import ANY_VERSION, Blob, BlobInfo
from shared.homes.archive import Archive
from shared.homes.archive.segments import digest, encode_segment
from shared.homes.readings import Reading, decode_readings, to_datetime

START = 1_772_323_200
FIRST_MINUTE = 5
"""Filing is due at five past, so starting there puts one at the end of each 60 minutes."""
PARTITIONS = 16
BATCHES_A_MINUTE = 40
SENSORS = [
    ("front", "door"),
    ("kitchen", "window"),
    ("hall", "motion"),
    ("lounge", "motion"),
    ("landing", "smoke"),
    ("lounge", "temperature"),
]
LISTED_BYTES = 700
"""About what Blob storage sends for each blob in a listing."""


class FolderStore:
    """A blob store for one caller at a time, which counts its requests."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.requests: Counter[str] = Counter()
        self.read_bytes: Counter[str] = Counter()

    async def get(self, name: str, *, known: Blob | None = None) -> Blob | None:
        data = await self.get_range(name, 0, -1)
        if data is None:
            return None
        return known if known and known.data == data else Blob(data, digest(data))

    async def get_range(self, name: str, offset: int, length: int) -> bytes | None:
        self.requests["read"] += 1
        if not (self.folder / name).exists():
            return None
        with (self.folder / name).open("rb") as file:
            file.seek(offset)
            data = file.read(length)
        self.read_bytes[Path(name).name.partition("-r")[0]] += len(data)
        return data

    async def put(self, name: str, data: bytes, *, etag: str | None) -> str:
        self.requests["write"] += 1
        path = self.folder / name
        if etag != ANY_VERSION and etag != (digest(path.read_bytes()) if path.exists() else None):
            raise Conflict(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        return "" if etag == ANY_VERSION else digest(data)

    async def delete(self, name: str) -> None:
        self.requests["delete"] += 1
        (self.folder / name).unlink(missing_ok=True)

    async def list(self, prefix: str) -> list[BlobInfo]:
        self.requests["list"] += 1
        paths = sorted(path for path in (self.folder / prefix).rglob("*") if path.is_file())
        self.read_bytes["listing"] += LISTED_BYTES * len(paths)
        return [
            BlobInfo(str(path.relative_to(self.folder)), path.stat().st_size, path.stat().st_mtime)
            for path in paths
        ]


def batches(homes: int, minute: int) -> Iterator[tuple[int, list[Reading], list[Event]]]:
    """A minute of the fleet. Times jitter to the microsecond, which is the worst case for size."""
    random = Random(minute).random
    every = PARTITIONS * BATCHES_A_MINUTE
    for number in range(min(every, homes)):
        start_us = (START + 60 * minute) * 10**6 + number // PARTITIONS * 1_500_000
        readings = [
            Reading(
                home_id,
                sensor_id,
                kind,
                start_us + int(random() * 1.4e6),
                int(180 + 60 * random()) / 10 if kind == "temperature" else float(random() < 0.1),
            )
            for home_id in (f"home-{home:07}" for home in range(number, homes, every))
            for sensor_id, kind in SENSORS
        ]
        readings.sort(key=lambda reading: reading.time_us)
        first = (minute * every + number) * len(readings)
        events = [
            Event(first + index, (reading.time_us // 1_000 + int(100 * random())) / 1e3, b"")
            for index, reading in enumerate(readings)
        ]
        yield number % PARTITIONS, readings, events


def write_minute(folder: Path, homes: int, minute: int) -> None:
    for partition, readings, events in batches(homes, minute):
        name, data = encode_segment(str(partition), None, readings, events)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def hot_path_us(homes: int) -> dict[str, float]:
    """CPU a reading for decoding bodies and encoding segments, over at most 100,000 readings."""
    decode = encode = count = 0.0
    for _, readings, events in batches(homes, 0):
        for reading, event in zip(readings, events, strict=True):
            body = {name: getattr(reading, name) for name in Reading.__struct_fields__}
            body["timestamp"] = to_datetime(body.pop("time_us")).isoformat().replace("+00:00", "Z")
            event.body = json.dumps(body).encode()
        began = time.process_time()
        decoded = [reading for event in events for reading in decode_readings(event)]
        between = time.process_time()
        encode_segment("0", None, decoded, events)
        decode, encode = decode + between - began, encode + time.process_time() - between
        assert decoded == readings
        if (count := count + len(events)) >= 100_000:
            break
    return {"decode_us": decode / count * 1e6, "segment_us": encode / count * 1e6}


def peak_mb() -> int:
    unit_bytes = 1 if sys.platform == "darwin" else 1_024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes // 10**6


def open_archive(store: FolderStore, clock: list[float]) -> Archive:
    async def partition_of(home_id: str) -> str:
        return str(int(home_id.removeprefix("home-")) % PARTITIONS)

    return Archive(store, clock=lambda: clock[0], random=Random(0), partition_of=partition_of)


def view_costs(folder: Path, now: float, minutes: int) -> dict[str, int]:
    """A view of the last day on a cold instance, and again when it is warm."""

    async def measure() -> dict[str, int]:
        store, clock = FolderStore(folder), [now]
        archive = open_archive(store, clock)
        history = await archive.home("home-0000000", start=now - 86_400, end=now)
        assert minutes > 1_300 or len(history.readings) == len(SENSORS) * minutes
        requests, size = store.requests.total(), store.read_bytes
        costs = {"cold_requests": requests, "cold_bytes": size.total()}
        costs["hour_bytes"] = sum(n for kind, n in size.items() if kind.startswith("hour-"))
        costs["catalog_bytes"] = size["catalog"]
        clock[0] += 30
        await archive.home("home-0000000", start=now - 86_400, end=now)
        return costs | {"warm_requests": store.requests.total() - requests}

    return asyncio.run(measure())


async def soak(folder: Path, homes: int, minutes: int) -> dict[str, object]:
    store, clock = FolderStore(folder), [float(START + 60 * FIRST_MINUTE)]
    archive = open_archive(store, clock)

    async def roll_up() -> float:
        began = time.process_time()
        while not (await archive.roll_up()).finished:
            pass
        return time.process_time() - began

    views, peaks, cpu_seconds = [], [], 0.0
    with ProcessPoolExecutor(1, get_context("spawn")) as other:
        hot_path = other.submit(hot_path_us, homes).result()
        for minute in range(1, minutes + 1):
            other.submit(write_minute, folder, homes, FIRST_MINUTE + minute - 1).result()
            clock[0] += 60
            # Just before a rollup is the worst moment for a view.
            views.append(other.submit(view_costs, folder, clock[0], minute).result())
            cpu_seconds += await roll_up()
            peaks.append(peak_mb())
            print(f"minute {minute}: {cpu_seconds:.1f} s, {peaks[-1]} MB", file=sys.stderr)
        clock[0] += 2 * 3_600  # So that every reading is filed, however short the run.
        cpu_seconds += await roll_up()
        filed_view = other.submit(view_costs, folder, clock[0], minutes).result()
    readings = homes * len(SENSORS) * minutes
    filed_bytes = sum(path.stat().st_size for path in folder.rglob("*.parquet"))
    hours = -(-(FIRST_MINUTE + minutes) // 60)
    return hot_path | {
        "readings": readings,
        "rollup_us": cpu_seconds / readings * 1e6,
        "rollup_requests_a_second": {k: n / minutes / 60 for k, n in store.requests.items()},
        "peak_mb_after_each_hour": peaks[59::60],
        "peak_mb": peak_mb(),
        "filed_bytes_a_reading": filed_bytes / readings,
        "worst_view": {name: max(view[name] for view in views) for name in views[0]},
        "view_once_filed": filed_view | {"hours": hours},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--homes", type=int, default=100_000)
    parser.add_argument("--minutes", type=int, default=60)
    options = parser.parse_args()
    os.environ.setdefault("POLARS_MAX_THREADS", "1")  # As on an instance with one core.
    with TemporaryDirectory() as folder:
        print(json.dumps(asyncio.run(soak(Path(folder), options.homes, options.minutes))))


if __name__ == "__main__":
    main()
