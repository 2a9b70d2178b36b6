"""A home, and the past that its one record carries."""

from datetime import UTC, datetime
from typing import Any, Literal

from msgspec import Struct

Mode = Literal["disarmed", "home", "away"]
ModeChange = tuple[float, Mode]

MODE_HISTORY_SECONDS = 7 * 86_400.0


class Home(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """Times are seconds since the epoch."""

    home_id: str
    name: str | None = None
    timezone: str = "UTC"
    mode: Mode = "disarmed"
    mode_since: float
    registered_at: float
    sensors: dict[str, str] = {}
    """Names by sensor id."""
    mode_history: tuple[ModeChange, ...] = ()
    """The changes before `mode_since`, oldest first."""

    def mode_at(self, epoch_seconds: float) -> Mode:
        """The mode in force at a time. Before the first known change, nobody had armed the home."""
        if epoch_seconds >= self.mode_since:
            return self.mode
        for since, mode in reversed(self.mode_history):
            if epoch_seconds >= since:
                return mode
        return "disarmed"

    def to_document(self) -> dict[str, Any]:
        """The home as its record has it, ready for JSON."""
        return {
            "home_id": self.home_id,
            "name": self.name,
            "timezone": self.timezone,
            "mode": self.mode,
            "mode_since": _iso(self.mode_since),
            "registered_at": _iso(self.registered_at),
            "sensors": self.sensors,
            "mode_history": [{"mode": mode, "since": _iso(at)} for at, mode in self.mode_history],
        }


def _iso(epoch_seconds: float) -> str:
    return datetime.fromtimestamp(epoch_seconds, UTC).isoformat().replace("+00:00", "Z")
