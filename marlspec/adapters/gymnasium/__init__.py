"""Gymnasium envs with several agents, which are the parts of tuples or the keys of dicts."""

from marlspec.adapters.gymnasium.build import from_gymnasium

__all__ = ["from_gymnasium"]
