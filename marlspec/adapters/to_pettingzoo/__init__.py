"""The way out to PettingZoo."""

from marlspec.adapters.to_pettingzoo.env import to_pettingzoo

__all__ = ["to_pettingzoo"]
