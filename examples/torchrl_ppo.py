"""A few steps of TorchRL's own PPO on a marlspec env. It needs the `torchrl` and `mpe` extras.

TorchRL's modules want dense tensors, so each kind of agent is a group, with its own actor, critic
and loss. The collector and the replay buffer serve all of them.
"""

from functools import partial

import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer, SamplerWithoutReplacement
from torchrl.modules import ProbabilisticActor
from torchrl.objectives import ClipPPOLoss, ValueEstimators

import marlspec as ms

ENVS, FRAMES, BATCHES, MINIBATCH = 4, 400, 3, 100


def make_env():
    return ms.from_pettingzoo("mpe2.simple_speaker_listener_v4", groups="kind")


def network(env, group, outputs, key):
    """An MLP that the agents of a group share, from their observation to `(group, key)`."""
    inputs = env.observation_spec[group, "observation"].shape[-1]
    layers = nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, outputs))
    return TensorDictModule(layers, in_keys=[(group, "observation")], out_keys=[(group, key)])


def make_actor(env, group):
    action = env.source.agent_spec(group)[0]["action"]
    return ProbabilisticActor(
        network(env, group, ms.num_params(action), "params"),
        in_keys={"params": (group, "params")},
        out_keys=[(group, "action")],
        distribution_class=partial(ms.distribution, action),
        return_log_prob=True,
        log_prob_key=(group, "log_prob"),
    )


def make_loss(env, group, actor):
    loss = ClipPPOLoss(actor, network(env, group, 1, "value"))
    # Each agent's own flags end its return, whether or not the episode goes on.
    names = ("action", "reward", "done", "terminated", "value", "advantage", "value_target")
    loss.set_keys(sample_log_prob=(group, "log_prob"), **{name: (group, name) for name in names})
    loss.make_value_estimator(ValueEstimators.GAE, gamma=0.95, lmbda=0.9)
    return loss


def main():
    torch.manual_seed(0)
    env = ms.to_torchrl(ms.SerialEnv(ENVS, make_env))
    env.set_seed(0)
    actors = {group: make_actor(env, group) for group in env.group_map}
    losses = nn.ModuleList(make_loss(env, group, actor) for group, actor in actors.items())
    optimiser = torch.optim.Adam(losses.parameters(), 1e-3)
    policy = TensorDictSequential(*actors.values())
    collector = Collector(
        env,
        policy,
        frames_per_batch=FRAMES,
        total_frames=FRAMES * BATCHES,
        auto_register_policy_transforms=False,
    )
    buffer = ReplayBuffer(
        storage=LazyTensorStorage(FRAMES), sampler=SamplerWithoutReplacement(), batch_size=MINIBATCH
    )

    for batch in collector:
        with torch.no_grad():
            for loss in losses:
                loss.value_estimator(batch, params=loss.critic_network_params)
        buffer.extend(batch.reshape(-1))
        for minibatch in buffer:
            terms = [loss(minibatch) for loss in losses]
            total = sum(t["loss_objective"] + t["loss_critic"] + t["loss_entropy"] for t in terms)
            optimiser.zero_grad()
            total.backward()
            nn.utils.clip_grad_norm_(losses.parameters(), 1.0, error_if_nonfinite=True)
            optimiser.step()
        reward = batch["next", "kind_0", "reward"].mean()
        print(f"reward per step {reward:.3f}, loss {total.item():.3f}")
    collector.shutdown()


if __name__ == "__main__":
    main()
