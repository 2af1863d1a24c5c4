"""Policy heads: a `torch.distributions` distribution for each action spec."""

from marlspec.policies.distributions.heads import distribution, num_params

__all__ = ["distribution", "num_params"]
