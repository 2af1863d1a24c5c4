"""An env of one's own: exclusive sensors, unlike actions, and an observation that grows."""

import torch
from tensordict import TensorDict, lazy_stack

import marlspec as ms


class Survey(ms.EnvBase):
    """A rover drives along a line. A mapper, if it chooses, adds the spot to its map."""

    def __init__(self):
        super().__init__()
        position = ms.BoundedTensorSpec(-10, 10, 1)
        rover = ms.CompositeSpec(position=position, sonar=ms.BoundedTensorSpec(0, 20, 2))
        mapper = ms.CompositeSpec(position=position, map=ms.BoundedTensorSpec(-10, 10, (-1, 1)))
        drive = ms.CompositeSpec(action=ms.BoundedTensorSpec(-1, 1, 1))
        note = ms.CompositeSpec(action=ms.DiscreteTensorSpec(2))
        reward = ms.CompositeSpec(reward=ms.UnboundedContinuousTensorSpec(1))
        self.observation_spec = {"agents": torch.stack([rover, mapper])}
        self.action_spec = {"agents": torch.stack([drive, note])}
        self.reward_spec = {"agents": reward.expand(2)}
        self.groups = {"agents": ["rover", "mapper"]}

    def _set_seed(self, seed):
        pass  # All randomness comes from self.generator, which set_seed has seeded.

    def _reset(self, tensordict=None):
        self.position = torch.rand(1, generator=self.generator)
        self.map = torch.zeros(0, 1)
        return self._observe()

    def _step(self, tensordict):
        rover, mapper = tensordict["agents"]
        self.position = (self.position + rover["action"]).clamp(-10, 10)
        if mapper["action"]:
            self.map = torch.cat([self.map, self.position[None]])
        result = self._observe()
        result["agents", "reward"] = mapper["action"].float().repeat(2, 1)
        result["terminated"] = torch.tensor([len(self.map) == 5])
        return result

    def _observe(self):
        walls = torch.cat([10 + self.position, 10 - self.position])
        rover = TensorDict(position=self.position, sonar=walls)
        mapper = TensorDict(position=self.position, map=self.map)
        return TensorDict(agents=lazy_stack([rover, mapper]))


env = Survey()
ms.check_env_specs(env)
env.set_seed(0)
episode = env.episodes(1, max_steps=100)[0]
print("Spots on the map:", episode["next", "agents"][:, 1]["map"].lengths().tolist())

rover = ms.TransformedEnv(Survey(), ms.Consolidate()).reset()["agents"][0]
print("The rover's placeholder for a map:", tuple(rover["map"].shape))
