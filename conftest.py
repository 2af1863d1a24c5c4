import os

# Keeps every Ray of the tests and the docs on loopback. Ray reads this when it is imported.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
