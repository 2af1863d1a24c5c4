"""PettingZoo envs as marlspec envs, and the other way round."""
