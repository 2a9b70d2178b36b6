"""The `homewatch` command line. It is not deployed."""

from shared.cli.main import main

__all__ = ["main"]
