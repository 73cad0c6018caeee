"""The `iwfit` command. A subcommand parses its flags before it imports its code, so `--help` answers at once."""

import re
import signal
import sys
import threading
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .jobs.flags import (
    ComparisonSettings,
    EvaluationSettings,
    Flags,
    HubSettings,
    PredictionSettings,
    RunSettings,
    TransferSettings,
    ULMFiTSettings,
)
from .jobs.parsing import add_fields, add_read_options, job_parser, parse, start_command, start_job
from .utils.messages import plain_errors


def train(argv: Sequence[str]) -> None:
    flags = start_job(TransferSettings, argv)
    from .jobs.transfer import TransferJob

    TransferJob(flags).run()


def ulmfit(argv: Sequence[str]) -> None:
    flags = start_job(ULMFiTSettings, argv)
    from .ulmfit.job import ULMFiTJob

    ULMFiTJob(flags).run()


def predict(argv: Sequence[str]) -> None:
    parser = ArgumentParser("iwfit predict", description="Write each row of a file with its label and probabilities.")
    parser.add_argument("model", help="a model folder or a Hub id")
    parser.add_argument("file", help="a file, folder or Hub data set")
    add_fields(parser, PredictionSettings, "predicting")
    add_read_options(parser, labelled=False)
    flags = start_command(parser, argv)
    from .jobs.predict import predict
    from .jobs.settings import read_options

    predict(flags["model"], flags["file"], PredictionSettings.from_flags(flags), read_options(flags))


def evaluate(argv: Sequence[str]) -> None:
    parser = ArgumentParser("iwfit evaluate", description="Score a model on labelled rows, alone or against another.")
    parser.add_argument("model", help="a model folder or a Hub id")
    parser.add_argument("file", nargs="?", help="a file, folder or Hub data set; by default the job's own scored rows")
    add_fields(parser, EvaluationSettings, "scoring")
    add_read_options(parser)
    flags = start_command(parser, argv)
    from .jobs.evaluate import evaluate
    from .jobs.settings import read_options

    evaluate(flags["model"], flags.get("file"), EvaluationSettings.from_flags(flags), read_options(flags))


def push(argv: Sequence[str]) -> None:
    parser = ArgumentParser("iwfit push", description="Upload a finished job's model, and none of its rows.")
    parser.add_argument("folder", help="the job's --output_dir")
    add_fields(parser, HubSettings, "the Hub")
    flags = start_command(parser, argv)
    from .jobs.push import push

    push(flags["folder"], HubSettings.from_flags(flags))


def report(argv: Sequence[str]) -> None:
    parser = ArgumentParser("iwfit report", description="Write a page and a table about a run's rows.")
    parser.add_argument("folder", help="the run's output_dir; or a comparison's, to sum up its finished runs")
    parser.add_argument("--format", choices=["csv", "parquet"], default="csv", help="of the table")
    flags = start_command(parser, argv)
    from .compare.summary import is_comparison, write_summary
    from .report.writing import report_on_folder

    if is_comparison(Path(flags["folder"])):
        write_summary(Path(flags["folder"]))
    else:
        report_on_folder(flags["folder"], flags["format"])


def parse_comparison(argv: Sequence[str]) -> tuple[ComparisonSettings, Flags, dict[str, Flags]]:
    """Return a comparison's settings, the flags of all its runs, and those of each method, as in `loss+epsilon=0`."""
    flags = start_job(RunSettings, argv, [ComparisonSettings])
    comparison = ComparisonSettings.from_flags(flags)
    parser = job_parser(RunSettings, [ComparisonSettings])
    method_flags: dict[str, Flags] = {}
    for method in (*comparison.methods, comparison.baseline):
        words = []
        for setting in re.split(r"\+(?=[a-z])", method)[1:]:
            name, _, value = setting.partition("=")
            words += [f"--{name}", *value.split()]
        method_flags[method] = parse(parser, words)
    return comparison, {name: value for name, value in flags.items() if name not in vars(comparison)}, method_flags


def compare(argv: Sequence[str]) -> None:
    requested = parse_comparison(argv)
    from .compare.command import compare
    from .compare.planning import Plan

    compare(Plan(*requested))


COMMANDS: dict[str, tuple[Callable[[Sequence[str]], Any], str]] = {
    "train": (train, "train a classifier on labelled texts"),
    "predict": (predict, "label the rows of a file"),
    "evaluate": (evaluate, "score a model on labelled rows, alone or against another"),
    "report": (report, "a page and a table about a run's rows"),
    "push": (push, "upload a finished job's model to the Hub"),
    "compare": (compare, "several methods over several seeds, and whether they differ"),
    "ulmfit": (ulmfit, "ULMFiT's three stages"),
}


@contextmanager
def _exit_on_signals(remedy: str) -> Iterator[None]:
    """Turn Ctrl-C and SIGTERM into `SystemExit` with a one-line message, so that half-written files are removed."""

    def stop(number: int, _frame: object) -> None:
        print(f"Interrupted. {remedy}", file=sys.stderr)
        raise SystemExit(128 + number)

    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous_handlers = {number: signal.signal(number, stop) for number in signals}
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def main(argv: Sequence[str] | None = None) -> None:
    if argv is None:
        argv = sys.argv[1:]
    summary = "\n".join(f"  {name:9} {description}" for name, (_, description) in COMMANDS.items())
    epilog = f"Each command has a --help of its own.\n{summary}"
    parser = ArgumentParser("iwfit", epilog=epilog, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=COMMANDS)
    command = parser.parse_args(argv[:1]).command
    remedy = "Finished files are whole. To go on, repeat the command"
    remedy += " with its --output_dir and --resume_from_checkpoint true." if command in ("train", "ulmfit") else "."
    run, _ = COMMANDS[command]
    with plain_errors(), _exit_on_signals(remedy):
        run(argv[1:])
