"""All benchmarks in one run. It prints their tables, and draws the plot of the docs."""

from pathlib import Path

import matplotlib
import torch

from benchmarks import (
    batches,
    collection,
    entities,
    envs,
    lists,
    mapped,
    policies,
    rows,
    scaling,
    specs,
    step_profile,
    training,
    transforms,
    views,
    vmas,
    workers,
)

PLOT = Path(__file__).parents[1] / "docs" / "images" / "scaling.png"


def draw(spec_rows: list[specs.Row], policy_rows: list[policies.Row]) -> None:
    matplotlib.use("Agg")
    from matplotlib import pyplot

    steps = [(r.agents, r.ours, r.theirs) for r in policy_rows if r.case == policies.NETWORK]
    panels = {"a step with a network per kind": steps} | {
        verb: [(row.agents, row.ours, row.other) for row in spec_rows if row.verb == verb]
        for verb in ("rand", "is_in")
    }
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
    collection.main()
    step_profile.main()
    entities.main()
    workers.main()
    policy_rows = policies.main()
    draw(specs.main(), policy_rows)
    tables = (batches, lists, training, rows, transforms, vmas, views, mapped, envs, scaling)
    for module in tables:
        module.main()
