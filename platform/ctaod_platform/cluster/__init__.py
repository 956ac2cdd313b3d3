"""Everything that talks to Ray."""

import os

# Ray reads these when it is imported. A cluster that was started elsewhere is found through RAY_ADDRESS;
# without one, the second setting keeps every Ray process on loopback (it applies on Linux too).
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
if not os.environ.get("RAY_ADDRESS"):
    os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
# Under `uv run`, Ray would upload the folder and build a new environment for the workers.
os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
