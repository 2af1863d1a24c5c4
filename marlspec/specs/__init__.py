"""Leaves, composites and stacks: what agents observe and do, described without padding."""
