"""The main job: unlike agents in one group, from specs to a checked rollout."""

import marlspec as ms

for name in ("mpe2.simple_speaker_listener_v4", "mpe2.simple_world_comm_v3"):
    with ms.from_pettingzoo(name) as env:
        team = env.agent_spec()
        print(f"\n== {name}: {len(team)} agents of {len(team.kinds)} kinds")
        print(team.select("observation", "action"))

        env.set_seed(0)
        episode = env.rollout(100)
        env.observation_spec.assert_is_in(episode["next"])
        env.full_action_spec.assert_is_in(episode)
        print(f"An episode of {len(episode)} steps, all within the specs:")
        for agent, data in env.by_agent(episode["next"]).items():
            seen, earned = tuple(data["observation"].shape), data["reward"].sum()
            print(f"  {agent:<16} observations {seen!s:<9} return {earned:8.2f}")

print("\n== A team with exclusive sensors, consolidated")
position = ms.BoundedTensorSpec(-1, 1, 2)
scout = ms.CompositeSpec(position=position, lidar=ms.BoundedTensorSpec(0, 10, 16))
drone = ms.CompositeSpec(position=position, camera=ms.BoundedTensorSpec(0, 1, (3, 8, 8)))
team = ms.LazyStackedCompositeSpec(scout, scout.clone(), drone)
full = ms.consolidate_spec(team)
full.assert_is_in(ms.consolidate_data(team.rand(), full))
print(f"Keys that all have: {list(team.keys())} before, {list(full.keys())} after")
print(full)
