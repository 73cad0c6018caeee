"""`iwfit predict`."""

from argparse import ArgumentParser
from collections.abc import Sequence

from ..data.writing import SUFFIXES
from ..jobs.prediction import PredictionSettings, predict
from ..jobs.settings import chosen, read_options
from ..messages import listing
from . import flags


def main(argv: Sequence[str]) -> None:
    parser = ArgumentParser("iwfit predict", description="Write each row of a file with its label and probabilities.")
    parser.add_argument("model", help="a model folder or a Hub id")
    parser.add_argument("file", help="a file, folder or Hub data set")
    parser.add_argument("--output", help=f"a new {listing(SUFFIXES)} file; by default NAME.predictions.csv")
    flags.add_running(parser)
    flags.add_reading(parser, labelled=False)
    flags.begin(given := flags.parse(parser, argv))
    predict(PredictionSettings(**chosen(PredictionSettings, given)), read_options(given))
