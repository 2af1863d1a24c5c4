"""Running an env to find where it breaks its own specs."""
