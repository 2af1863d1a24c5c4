"""Hold unlike agents in one spec, then sample, check, repair and consolidate their data."""

import torch

import marlspec as ms


def scout() -> ms.CompositeSpec:
    return ms.CompositeSpec(
        position=ms.BoundedTensorSpec(-1, 1, 2),
        lidar=ms.BoundedTensorSpec(0, 10, 16),
        action=ms.DiscreteTensorSpec(5),
    )


def drone() -> ms.CompositeSpec:
    return ms.CompositeSpec(
        position=ms.BoundedTensorSpec(-1, 1, 3),
        camera=ms.BoundedTensorSpec(0, 255, (3, 8, 8), dtype=torch.uint8),
        action=ms.BoundedTensorSpec(-1, 1, 4),
    )


def main() -> None:
    team = torch.stack([scout() for _ in range(100)] + [drone() for _ in range(20)])
    print(f"{len(team)} agents of {len(team.kinds)} kinds:\n{team}\n")

    data = team.rand(generator=torch.Generator().manual_seed(0))
    print("A scout's action:", data[0]["action"])
    print("A drone's action:", data[-1]["action"])

    data[7]["action"] = torch.tensor(9)
    data[110]["position"][2] = torch.nan
    print("\nAfter two bad writes:", *team.violations(data), sep="\n  ")
    data = team.project(data)
    print("In the spec after project:", team.is_in(data))

    shared = ms.consolidate_spec(team)
    data = ms.consolidate_data(data, shared)
    shared.assert_is_in(data)
    print("\nKeys that all agents have:", list(team.keys()))
    print("After consolidation:", list(shared.keys()))
    print("A drone's lidar:", data[-1]["lidar"])


if __name__ == "__main__":
    main()
