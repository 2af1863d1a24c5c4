"""Speed and memory, as ratios measured side by side. `python -m benchmarks` runs them all."""

import os

# Keeps the benchmarks' Ray on loopback. Ray reads this when it is imported.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
