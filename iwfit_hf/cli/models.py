"""The commands that take a trained model: `iwfit predict`, `iwfit evaluate` and `iwfit push`."""

from argparse import ArgumentParser
from collections.abc import Sequence

from ..jobs import evaluate as evaluation
from ..jobs import predict as prediction
from ..jobs import push as publishing
from ..jobs.settings import read_options, select_fields
from .flags import add_fields, add_read_options, start_command


def predict(argv: Sequence[str]) -> None:
    parser = ArgumentParser("iwfit predict", description="Write each row of a file with its label and probabilities.")
    parser.add_argument("model", help="a model folder or a Hub id")
    parser.add_argument("file", help="a file, folder or Hub data set")
    add_fields(parser, prediction.PredictionSettings, "predicting")
    add_read_options(parser, labelled=False)
    flags = start_command(parser, argv)
    settings = prediction.PredictionSettings(**select_fields(prediction.PredictionSettings, flags))
    prediction.predict(flags["model"], flags["file"], settings, read_options(flags))


def evaluate(argv: Sequence[str]) -> None:
    parser = ArgumentParser("iwfit evaluate", description="Score a model on labelled rows, alone or against another.")
    parser.add_argument("model", help="a model folder or a Hub id")
    parser.add_argument("file", nargs="?", help="a file, folder or Hub data set; by default the job's own test rows")
    add_fields(parser, evaluation.EvaluationSettings, "scoring")
    add_read_options(parser)
    flags = start_command(parser, argv)
    settings = evaluation.EvaluationSettings(**select_fields(evaluation.EvaluationSettings, flags))
    evaluation.evaluate(flags["model"], flags.get("file"), settings, read_options(flags))


def push(argv: Sequence[str]) -> None:
    parser = ArgumentParser("iwfit push", description="Upload a finished job's model, and none of its rows.")
    parser.add_argument("folder", help="the job's --output_dir")
    add_fields(parser, publishing.HubSettings, "the Hub")
    flags = start_command(parser, argv)
    publishing.push(flags["folder"], publishing.HubSettings(**select_fields(publishing.HubSettings, flags)))
