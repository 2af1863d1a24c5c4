"""Many envs as one batch: in this process, in worker processes, or on Ray."""
