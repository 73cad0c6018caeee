"""`iwfit report`."""

from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from ..compare.summary import is_comparison, write_summary
from ..report.groups import describe_weak_groups
from ..report.writing import write
from ..utils.messages import listing, plain_warnings, say


def main(argv: Sequence[str]) -> None:
    parser = ArgumentParser("iwfit report", description="Write a page and a table about a run's rows.")
    parser.add_argument("folder", help="the run's output_dir; or a comparison's, to sum up its finished runs")
    parser.add_argument("--format", choices=["csv", "parquet"], default="csv", help="of the table")
    args = parser.parse_args(argv)
    if is_comparison(Path(args.folder)):
        write_summary(Path(args.folder))
    else:
        plain_warnings()
        written = write(args.folder, None, args.format)
        say(f"Wrote {written.page} and {written.table}")
        if written.worth_a_look:
            say(f"Rows worth a look: {listing(f'{rows:,} {split}' for split, rows in written.worth_a_look.items())}")
        for line in describe_weak_groups(written.weak_groups):
            say(line)
        say("Correct rows on the page or in the table, and train again with --corrections FILE.")
