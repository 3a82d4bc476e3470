"""Keeps Ray on this machine. As a program, it runs a script under that rule: `local_ray.py SCRIPT [ARGUMENT...]`.

With VERL_PLATFORM=cpu in the environment, verl also runs without a GPU.
"""

import os
import runpy
import secrets
import sys
from pathlib import Path

HERE = Path(__file__).parent


def confine():
    """Call it before Ray or verl is imported."""
    os.environ |= {
        "RAY_ADDRESS": "local",  # Never join a cluster that is already running.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too: use loopback, not the route to a public address.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_TOKEN": secrets.token_hex(),  # Otherwise Ray would save one in the home folder.
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    if os.environ.get("VERL_PLATFORM") == "cpu":
        os.environ |= {"VERL_USE_EXTERNAL_MODULES": "cpu_verl", "VERL_ENGINE_DEVICE": "cuda"}
        os.environ["PYTHONPATH"] = os.pathsep.join([str(HERE), *filter(None, [os.environ.get("PYTHONPATH")])])

    from ray._private.node import Node

    # The dashboard's process asks the clouds' metadata addresses where it runs, even with the dashboard and usage
    # statistics off, and Ray has no switch for that process.
    assert Node.start_api_server
    Node.start_api_server = lambda *_, **__: None


if __name__ == "__main__":
    confine()
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
