"""The `iwfit` command. Only this package sees a command line."""

import sys
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Sequence
from importlib import import_module

from ..messages import plain_errors
from .jobs import TransferJob, ULMFiTJob

SUMMARY = """Each command has a --help of its own.
  train     pre-train on a source, then fine-tune on a target with instance weights
  ulmfit    ULMFiT's three stages
  compare   several methods over several seeds, and whether they differ
  predict   label the rows of a file
  evaluate  score a model on labelled rows, alone or against another
  report    a page and a table about a run's rows
"""


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = ArgumentParser("iwfit", epilog=SUMMARY, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["train", "ulmfit", "compare", "predict", "evaluate", "report"])
    command = parser.parse_args(words[:1]).command
    with plain_errors():
        if command in ("train", "ulmfit"):
            (TransferJob if command == "train" else ULMFiTJob).from_command_line(words[1:]).run()
        else:
            import_module(f".{command}", __name__).main(words[1:])
