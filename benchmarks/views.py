"""Views of a rollout against hand-written stacking and padding: `python -m benchmarks.views`."""

from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.table import Table
from torch.nn.functional import one_hot, pad

import marlspec as ms
from benchmarks.teams import our_team
from benchmarks.timing import alternate, show_seconds


class Row(NamedTuple):
    view: str
    ours: float
    by_hand: float

    @property
    def ratio(self) -> float:
        return self.ours / self.by_hand


def measure(agents: int = 64, steps: int = 100) -> list[Row]:
    """The seconds that each view takes on a rollout, beside code that knows the team by heart."""
    team = our_team(agents)
    rollout, kinds = team.rand((steps,)), team.kinds
    # The code by hand gets members of its own, so that the views' data has none to keep up.
    members = rollout.clone().unbind(1)
    by_kind, padded, flat = ms.ByKind(team), ms.Padded(team), ms.Flat(team)
    widest = padded.spec.zero((steps,))[:, 0]
    options, width = [team[kind[0]]["action"].n for kind in kinds], flat.spec.shape[-1]

    def stack_by_hand() -> list[dict[str, torch.Tensor]]:
        return [
            {
                key: torch.stack([members[i][key] for i in kind], 1)
                for key in members[kind[0]].keys()
            }
            for kind in kinds
        ]

    def pad_by_hand() -> dict[str, torch.Tensor]:
        def entry(member: Any, key: str, blank: torch.Tensor) -> torch.Tensor:
            x = member.get(key, blank)
            return x if x.shape == blank.shape else pad(x, (0, blank.shape[-1] - x.shape[-1]))

        return {
            key: torch.stack([entry(member, key, blank) for member in members], 1)
            for key, blank in widest.items()
        }

    def flatten_by_hand() -> torch.Tensor:
        vectors = torch.zeros(steps, agents, width)
        for kind, n, block in zip(kinds, options, stack_by_hand()):
            block["action"] = one_hot(block["action"], n)
            joined = torch.cat([x.flatten(2).float() for x in block.values()], -1)
            vectors[:, kind, : joined.shape[-1]] = joined
        return vectors

    for block, expected in zip(by_kind(rollout).values(), stack_by_hand(), strict=True):
        torch.testing.assert_close(block.to_dict(), expected)
    torch.testing.assert_close(padded(rollout).to_dict(), pad_by_hand())
    torch.testing.assert_close(flat(rollout), flatten_by_hand())
    return [
        Row("ByKind", *alternate(lambda: by_kind(rollout), stack_by_hand)),
        Row("Padded", *alternate(lambda: padded(rollout), pad_by_hand)),
        Row("Flat", *alternate(lambda: flat(rollout), flatten_by_hand)),
    ]


def main() -> None:
    table = Table("", title="Views of 100 steps of 64 agents, CPU time on one thread")
    for column in ("marlspec", "by hand", "times as long"):
        table.add_column(column, justify="right")
    for row in measure():
        times = show_seconds(row.ours), show_seconds(row.by_hand)
        table.add_row(row.view, *times, f"{row.ratio:.2f}")
    Console().print(table)


if __name__ == "__main__":
    main()
