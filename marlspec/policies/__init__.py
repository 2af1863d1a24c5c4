"""From an agent's data to its action: the team's policy, its heads, and deploying it."""
