"""Where the time of a policy step goes: `python -m benchmarks.step_profile`.

It samples the stack on a timer, since a tracing profiler inflates many small Python calls.
"""

import signal
import time
from collections import Counter
from types import FrameType

import torch
from rich.console import Console
from rich.table import Table

import marlspec as ms
from benchmarks.idle import IdleEnv
from benchmarks.policies import STEPS, networks, through_by_kind
from benchmarks.teams import SIZES

# A sample goes to the innermost of these functions on the stack.
PARTS = {
    "Module._wrapped_call_impl": "the networks",
    "through_by_kind.<locals>.policy": "the policy's own lines, and update",
    "ByKind.__call__": "ByKind and its inverse",
    "ByKind.inverse": "ByKind and its inverse",
    "ActionReader.read": "checking the actions",
    "Batch.actions": "to and from the env's dicts",
    "Batch.step": "to and from the env's dicts",
    "Buffer.read": "making the step's tensors",
    "Compose._step": "the transforms",
    "Recorder.add": "copying the step into the rollout",
    "Recorder.finish": "copying the step into the rollout",
    "EnvBase.step_mdp": "step_mdp",
}
REST = "the rest, with the reset"


def shares(agents: int, *transforms: ms.Transform, seconds: float = 4.0) -> Counter[str]:
    """How many samples fell into each part."""
    env = ms.from_pettingzoo(IdleEnv(agents))
    env = ms.TransformedEnv(env, ms.Compose(*transforms)) if transforms else env
    policy, samples = through_by_kind(env, networks()), Counter[str]()

    def sample(_: int, frame: FrameType | None) -> None:
        while frame is not None and frame.f_code.co_qualname not in PARTS:
            frame = frame.f_back
        samples[REST if frame is None else PARTS[frame.f_code.co_qualname]] += 1

    env.rollout(2, policy)
    before = signal.signal(signal.SIGPROF, sample)
    signal.setitimer(signal.ITIMER_PROF, 0.002, 0.002)
    end = time.process_time() + seconds
    while time.process_time() < end:
        env.rollout(STEPS[agents], policy)
    signal.setitimer(signal.ITIMER_PROF, 0)
    signal.signal(signal.SIGPROF, before)
    return samples


def main() -> None:
    torch.set_num_threads(1)
    columns = [shares(agents) for agents in SIZES]
    columns.append(shares(SIZES[0], ms.StepCounter(), ms.RewardSum()))
    teams = [f"{count:,} agents" for count in SIZES]
    table = Table("share of a policy step", *teams, f"{teams[0]}, transformed")
    for part in dict.fromkeys([*PARTS.values(), REST]):
        table.add_row(part, *(f"{own[part] / own.total():.0%}" for own in columns))
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
