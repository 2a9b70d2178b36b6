"""Skipping for a missing tool, which CI must never do."""

import os

import pytest


def missing(reason):
    if os.environ.get("CI", "").lower() == "true":
        pytest.fail(f"{reason}; in CI nothing is skipped")
    pytest.skip(reason)
