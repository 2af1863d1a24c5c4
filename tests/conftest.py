import os

import pytest
import torch
from hypothesis import HealthCheck, settings

# The envs that draw with pygame need no screen and no sound card.
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")

torch.set_num_threads(1)

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=50,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
# For a long search with new examples each time: pytest --hypothesis-profile=thorough
settings.register_profile(
    "thorough", settings.get_profile("quick"), derandomize=False, max_examples=300
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def seeded():
    """An env's generator starts from torch's, so this makes its random actions repeat too."""
    torch.manual_seed(0)
