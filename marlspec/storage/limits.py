"""How much a file may hold. Writers refuse whatever readers would."""

SPEC_BYTES = 64 * 2**20
"""The size of a spec's JSON."""

DEPTH = 64
"""Composites and stacks inside one another; likewise tensordicts, and lists and dicts."""

DIMS = 64
"""The dims of one shape."""

# A few bytes can stand for any number of these, so they are counted before anything is built.

MEMBERS = 1_000_000
"""The members of all stacks, with nested stacks multiplied out."""

ENTRIES = 5_000_000
"""The entries of all composites, in each member."""

BOUNDS = 100_000_000
"""The elements of all stored bounds, once each `low` is broadcast against its `high`."""
