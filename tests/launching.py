"""Starts real processes under `accelerate launch`, on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}


def launch(*command, machines=1):
    """Two processes, on one machine or as two."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # `--cpu` would silently start a single process.
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    launcher += [f"--num_machines={machines}", "--main_process_ip=127.0.0.1", f"--main_process_port={port}"]
    processes = [
        subprocess.Popen([*launcher, f"--machine_rank={rank}", *map(str, command)], env=os.environ | ENVIRONMENT)
        for rank in range(machines)
    ]
    try:
        assert [process.wait(timeout=900) for process in processes] == [0] * machines
    finally:
        for process in processes:
            process.terminate()
