"""All benchmarks in one run. It prints their tables, and draws the plot of the docs."""

from pathlib import Path

import matplotlib
import torch

from benchmarks import envs, floors, scaling, specs, views

PLOT = Path(__file__).parents[1] / "docs" / "images" / "scaling.png"


def draw(spec_rows: list[specs.Row], env_rows: list[envs.Row]) -> None:
    matplotlib.use("Agg")
    from matplotlib import pyplot

    panels = {
        verb: [(row.agents, row.ours, row.other) for row in spec_rows if row.verb == verb]
        for verb in ("rand", "is_in")
    }
    panels["a step of a random rollout"] = [
        (row.agents, row.ours, row.theirs)
        for row in env_rows
        if row.case == "random rollout, one group"
    ]
    figure, axes = pyplot.subplots(1, 3, figsize=(10, 3.2), sharey=True, layout="constrained")
    for axis, (title, points) in zip(axes, panels.items()):
        agents, ours, theirs = zip(*points)
        axis.loglog(agents, [t * 1e3 for t in theirs], "s--", color="gray", label="TorchRL")
        axis.loglog(agents, [t * 1e3 for t in ours], "o-", label="marlspec")
        axis.set_xticks(agents, [f"{count:,}" for count in agents])
        axis.set(title=title, xlabel="agents of four kinds")
        axis.minorticks_off()
    axes[0].set_ylabel("milliseconds")
    axes[0].legend()
    figure.savefig(PLOT, dpi=110)


if __name__ == "__main__":
    torch.set_num_threads(1)
    spec_rows = specs.main()
    env_rows = envs.measure()
    envs.show(env_rows)
    views.main()
    scaling.report()
    floors.main()
    draw(spec_rows, env_rows)
