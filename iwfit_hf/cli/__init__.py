"""The `iwfit` command. Only this package parses command lines."""

import signal
import sys
import threading
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ..utils.messages import plain_errors
from . import compare, models, report
from .jobs import TransferJob, ULMFiTJob

COMMANDS: dict[str, tuple[Callable[[Sequence[str]], object], str]] = {
    "train": (lambda argv: TransferJob.from_command_line(argv).run(), "train a classifier on labelled texts"),
    "predict": (models.predict, "label the rows of a file"),
    "evaluate": (models.evaluate, "score a model on labelled rows, alone or against another"),
    "report": (report.main, "a page and a table about a run's rows"),
    "push": (models.push, "upload a finished job's model to the Hub"),
    "compare": (compare.main, "several methods over several seeds, and whether they differ"),
    "ulmfit": (lambda argv: ULMFiTJob.from_command_line(argv).run(), "ULMFiT's three stages"),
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
