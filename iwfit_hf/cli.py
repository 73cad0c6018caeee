"""The `iwfit` command."""

import sys
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Sequence
from pathlib import Path

from .experiments.comparison.command import compare
from .experiments.comparison.summary import is_comparison, write_summary
from .experiments.prediction import predict
from .experiments.transfer import TransferJob
from .experiments.ulmfit import ULMFiTJob
from .messages import plain_errors, say
from .report.writing import write_report

SUMMARY = """Each command has a --help of its own.
  train    pre-train on a source, then fine-tune on a target with instance weights
  ulmfit   ULMFiT's three stages
  compare  several methods over several seeds, and whether they differ
  predict  label the rows of a file
  report   a page and a table about a run's rows
"""


def report(argv: Sequence[str]) -> None:
    parser = ArgumentParser("iwfit report", description="Write a page and a table about a run's rows.")
    parser.add_argument("folder", help="the run's output_dir; or a comparison's, to sum up its finished runs")
    parser.add_argument("--format", choices=["csv", "parquet"], default="csv", help="of the table")
    given = parser.parse_args(argv)
    if is_comparison(Path(given.folder)):
        write_summary(Path(given.folder))
        return
    page = write_report(given.folder, table_format=given.format)
    say(f"Wrote {page} and {page.with_suffix(f'.{given.format}')}")


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = ArgumentParser("iwfit", epilog=SUMMARY, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["train", "ulmfit", "compare", "predict", "report"])
    command = parser.parse_args(words[:1]).command
    with plain_errors():
        if command in ("train", "ulmfit"):
            (TransferJob if command == "train" else ULMFiTJob).from_command_line(words[1:]).run()
        else:
            {"compare": compare, "predict": predict, "report": report}[command](words[1:])
