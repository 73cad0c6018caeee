"""Real processes that start at once: each is forked from a server that has imported torch and transformers.

The server has not imported this package. It cannot serve a test of what the libraries do on import, such as reading
HF_ENDPOINT. Such a test starts `sys.executable`, with `ENVIRONMENT`.
"""

import multiprocessing
import os
import runpy
import socket
import sys
import tempfile
import time
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parent.parent
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
TIMEOUT_SECONDS = 900

SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(["tests.preloaded"])


def _interpret(arguments, environment, output):
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)  # the default again, for the workers of a data loader
    with open(output, "ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    match arguments:
        case ["-c", code, *rest]:
            sys.argv = ["-c", *rest]
            exec(code, {"__name__": "__main__"})
        case ["-m", module, *rest]:
            sys.argv = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_]:
            sys.argv = arguments
            runpy.run_path(script, run_name="__main__")


def _run_together(arguments, environments, exit_code=0):
    """Run the same program once in each environment, and return what was printed. One failure ends all."""
    with tempfile.NamedTemporaryFile("r", encoding="utf-8", errors="replace") as output:
        processes = [
            SERVER.Process(target=_interpret, args=(list(map(str, arguments)), environment, output.name))
            for environment in environments
        ]
        with mock.patch.dict(os.environ, ENVIRONMENT):  # by which a new server finds `tests`
            for process in processes:
                process.start()
        deadline = time.monotonic() + TIMEOUT_SECONDS
        try:
            while running := [process.sentinel for process in processes if process.is_alive()]:
                assert wait(running, deadline - time.monotonic()), f"Timed out after printing:\n{output.read()}"
                if any(process.exitcode not in (None, exit_code) for process in processes):
                    break
            exit_codes = [process.exitcode for process in processes]
        finally:
            for process in processes:
                process.kill()
        printed = output.read()
    assert set(exit_codes) == {exit_code}, f"Exited with {exit_codes} after printing:\n{printed}"
    return printed


def python(*arguments, environment=None, exit_code=0):
    """Run `python SCRIPT`, `python -m MODULE` or `python -c CODE`, and return its output and errors as one text."""
    return _run_together(arguments, [os.environ | ENVIRONMENT | (environment or {})], exit_code)


def on_loopback():
    """Return the options of `accelerate launch` that make its processes meet at a free local port."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return ["--main_process_ip=127.0.0.1", f"--main_process_port={probe.getsockname()[1]}"]


def launch(*command, machines=1, config=None):
    """Run `accelerate launch` with two processes on loopback, on one machine or as two, and return what they print.

    Accelerate reads the command and sets the environment. Only torchrun, which starts the processes, is replaced.
    """
    from accelerate.commands.launch import launch_command, launch_command_parser

    # `--cpu` would silently start a single process.
    options = ["--config_file", config] if config else ["--multi_gpu", "--num_processes=2"]
    printed = []

    def torchrun(given):
        assert int(given.nproc_per_node) == 2
        per_machine = 2 // machines
        shared = os.environ | ENVIRONMENT | {"MASTER_ADDR": given.master_addr, "MASTER_PORT": str(given.master_port)}
        shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": str(per_machine)}
        ranks = [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank % per_machine)} for rank in (0, 1)]
        printed.append(_run_together([given.training_script, *given.training_script_args], ranks))

    arguments = [*options, *on_loopback(), *command]
    with mock.patch("torch.distributed.run.run", torchrun):
        launch_command(launch_command_parser().parse_args(list(map(str, arguments))))
    return printed[0]
