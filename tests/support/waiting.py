"""Waiting for another thread or process."""

import time


def until(condition, timeout_seconds=20, *, every_seconds=0.02):
    """The condition's first true value. The timeout only bounds a test that is going to fail."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {timeout_seconds} s"
        time.sleep(every_seconds)
    return value
