"""`iwfit report`."""

from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from ..comparison.summary import is_comparison, write_summary
from ..messages import listing, plain_warnings, say
from ..report.writing import write


def main(argv: Sequence[str]) -> None:
    parser = ArgumentParser("iwfit report", description="Write a page and a table about a run's rows.")
    parser.add_argument("folder", help="the run's output_dir; or a comparison's, to sum up its finished runs")
    parser.add_argument("--format", choices=["csv", "parquet"], default="csv", help="of the table")
    given = parser.parse_args(argv)
    if is_comparison(Path(given.folder)):
        write_summary(Path(given.folder))
    else:
        plain_warnings()
        written = write(given.folder, None, given.format)
        say(f"Wrote {written.page} and {written.table}")
        if written.wrong:
            say(f"Evidently wrong labels: about {listing(f'{n:,} {split}' for split, n in written.wrong.items())}")
        say("Mend rows on the page or in the table's column correction, and train again with --corrections FILE.")
