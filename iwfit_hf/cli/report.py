"""`iwfit report`."""

from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from ..comparison.summary import is_comparison, write_summary
from ..messages import say
from ..report.writing import write_report


def main(argv: Sequence[str]) -> None:
    parser = ArgumentParser("iwfit report", description="Write a page and a table about a run's rows.")
    parser.add_argument("folder", help="the run's output_dir; or a comparison's, to sum up its finished runs")
    parser.add_argument("--format", choices=["csv", "parquet"], default="csv", help="of the table")
    given = parser.parse_args(argv)
    if is_comparison(Path(given.folder)):
        write_summary(Path(given.folder))
    else:
        page = write_report(given.folder, table_format=given.format)
        say(f"Wrote {page} and {page.with_suffix(f'.{given.format}')}")
