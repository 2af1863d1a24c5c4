"""The envs whose `state_dict` is in `samples/`, as the release of each format wrote it."""

import numpy as np
import torch
from gymnasium import spaces

import marlspec as ms
from tests.adapters.pettingzoo.toys import Role, Together, box


def normalized(env):
    return ms.TransformedEnv(env, ms.Compose(ms.RewardSum(), ms.Normalize()))


def speaker():
    return ms.from_pettingzoo("mpe2.simple_speaker_listener_v4")


def masked():
    sees = spaces.Dict(action_mask=spaces.Box(1, 1, (3,), np.int8), features=box(2))
    return ms.from_pettingzoo(Together(Role(sees), Role(sees)))


def narrow():
    cast = ms.Apply(lambda reward: reward.to(torch.bfloat16), "reward")
    return ms.TransformedEnv(speaker(), ms.Compose(cast, ms.RewardSum()))


def named():
    tag = ms.from_pettingzoo("mpe2.simple_tag_v4", kinds="name")
    return ms.TransformedEnv(tag, ms.Compose(ms.Normalize(), ms.ScaleRewards()))


V1 = {
    "lazy": lambda: normalized(ms.SerialEnv(2, speaker)),
    "dense": lambda: normalized(ms.from_pettingzoo("mpe2.simple_spread_v4")),
    "masked": lambda: normalized(masked()),
    "narrow": narrow,
}
V2 = {"named": named, "masked": V1["masked"]}
ENVS = {"v1": V1, "v2": V2}
