"""From rollouts to what a loss needs."""
