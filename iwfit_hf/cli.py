"""The `iwfit` command."""

import argparse
import sys
from collections.abc import Sequence

from .experiments.transfer import TransferJob
from .experiments.ulmfit import ULMFiTJob

COMMANDS = {
    "train": lambda argv: TransferJob.from_command_line(argv).run(),
    "ulmfit": lambda argv: ULMFiTJob.from_command_line(argv).run(),
}


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="iwfit", epilog="Each command has a --help of its own.")
    parser.add_argument("command", choices=list(COMMANDS))
    COMMANDS[parser.parse_args(words[:1]).command](words[1:])
