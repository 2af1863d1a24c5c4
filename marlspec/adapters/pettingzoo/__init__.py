"""PettingZoo envs as marlspec envs."""
