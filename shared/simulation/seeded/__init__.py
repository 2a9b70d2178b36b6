"""The production consumers under faults that one seed chooses. See `docs/simulation.md`."""
