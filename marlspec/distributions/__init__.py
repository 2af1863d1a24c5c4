"""Policy heads: a `torch.distributions` distribution for each action spec."""

from marlspec.distributions.heads import distribution, num_params

__all__ = ["distribution", "num_params"]
