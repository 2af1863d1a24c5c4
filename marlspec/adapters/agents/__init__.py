"""The engine for raw envs that speak agent by agent, which PettingZoo and Gymnasium share."""
