"""Environments: their specs, stepping, rollouts and checks."""
