"""The production code on a virtual clock: seeded faults, checkers and the benchmark."""
