"""Gymnasium envs with a `Tuple` of spaces, one for each agent."""

from marlspec.adapters.gymnasium.build import from_gymnasium

__all__ = ["from_gymnasium"]
