"""`iwfit evaluate`."""

from argparse import ArgumentParser
from collections.abc import Sequence

from ..jobs.evaluation import EvaluationSettings, evaluate
from ..jobs.settings import chosen, read_options
from . import flags


def main(argv: Sequence[str]) -> None:
    parser = ArgumentParser("iwfit evaluate", description="Score a model on labelled rows, alone or against another.")
    parser.add_argument("model", help="a model folder or a Hub id")
    parser.add_argument("file", nargs="?", help="a file, folder or Hub data set; by default the job's own test rows")
    parser.add_argument("--against", metavar="MODEL", help="another model, to give the difference from")
    parser.add_argument("--output", metavar="F.json", help="a new file for all the figures")
    flags.add_running(parser)
    flags.add_reading(parser)
    flags.begin(given := flags.parse(parser, argv))
    evaluate(EvaluationSettings(**chosen(EvaluationSettings, given)), read_options(given))
