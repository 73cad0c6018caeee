"""The flags that the jobs share. The parser has no defaults, since those follow the model: see jobs/settings.py."""

import os
from argparse import ArgumentParser, ArgumentTypeError, HelpFormatter
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from transformers import HfArgumentParser, TrainingArguments, logging
from transformers.hf_argparser import string_to_bool

from ..data.problems import IN_WORDS
from ..messages import plain_warnings, say
from ..weighting.rules import RULES

# Flags that start so have no effect without the other.
_NEEDS = {
    "source_": "source",
    "max_source_": "source",
    "general_": "general",
    "date_format": "date_column",
    "flip_to": "flip_labels",
}


def positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise ArgumentTypeError(f"{text} must be a whole number of at least 1")
    return int(text)


def add_reading(parser: ArgumentParser, prefix: str = "", labelled: bool = True) -> None:
    title = f"reading the {prefix[:-1]}, where it differs" if prefix else "reading data (each is guessed if not given)"
    add = parser.add_argument_group(title).add_argument
    add(f"--{prefix}text_column", nargs="+", help="a name, or a place counted from 1; several are joined")
    add(f"--{prefix}text_pair_column", help="the second text of a pair")
    if labelled:
        add(f"--{prefix}label_column", help="a name, or a place counted from 1")
        add(f"--{prefix}problem_type", choices=list(IN_WORDS), help=", or ".join(IN_WORDS.values()))
        add(f"--{prefix}split_column", help="a column that says train, validation or test; never guessed")
    add(f"--{prefix}encoding", help="such as utf-8 or cp1252")
    add(f"--{prefix}separator", help='one character, or "tab"')
    add(f"--{prefix}header", type=int, help="the header's row number, or 0 if there is none")
    add(f"--{prefix}sheet", help="a workbook's sheet")
    add(f"--{prefix}config_name", help="a Hub data set's configuration")


def add_running(parser: ArgumentParser) -> None:
    """For a command that runs a trained model."""
    parser.add_argument("--batch_size", type=positive, help="64 by default")
    parser.add_argument("--max_seq_length", type=positive, help="by default the length used in training")
    parser.add_argument("--trust_remote_code", action="store_true", help="let a Hub model run its own code")


def _add_configs(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("weighting").add_argument
    add("--rule", help=f"one of {', '.join(RULES)}")
    add("--epsilon", type=float, help="added to the metric; by default a moving average of it")
    add("--burn_in_epochs", type=int, help="how long hard_mixing uses the loss")
    add("--metric_bounds", type=float, nargs=2, metavar=("LOW", "HIGH"), help="limits on metric + epsilon")
    add("--focal_gamma", type=float, help="the exponent of focal")
    add("--prediction_pull", type=float, help="toward a row's earlier predictions; 2 for wrong labels")
    add("--weight_column", help="a column of fixed weights")
    add("--class_weights", nargs="+", help="balanced, LABEL=WEIGHT pairs, or one number a class")
    add("--id_column", help="a column of ids for the loss history")

    add = parser.add_argument_group("fine-tuning").add_argument
    add("--finetuning", choices=["recommended"], help="the best measured defaults for the flags below")
    add("--adversarial", type=float, help="the radius of a second, perturbed pass")
    add("--adversarial_easing", type=float, help="multiplies a row's radius by exp(-loss) to this power")
    add("--layerwise_lr_decay", type=float, help="each lower group's share of the rate above")
    add("--layer_groups", nargs="+", help="module names, bottom to top; commas join several")
    add("--freeze", choices=["embedding", "encoder"], help="keep that part fixed")
    for name, help in [
        ("slanted_triangular", "ULMFiT's schedule"),
        ("gradual_unfreezing", "thaw the layer groups from the top"),
        ("average_parameters", "evaluate and save a moving average of the parameters"),
        ("skip_padding", "do no work on padding, where the result is the same (the default)"),
    ]:
        add(f"--{name}", type=string_to_bool, nargs="?", const=True, help=help)
        add(f"--no_{name}", dest=name, action="store_false", help=f"turn --{name} off")


def job_parser(command: str, description: str | None, kind: Any, second: str) -> ArgumentParser:
    """`kind` is the job's own settings, and `second` the prefix of the flags for its other data set."""
    options = {"description": description, "allow_abbrev": False, "formatter_class": HelpFormatter}
    parser = HfArgumentParser([TrainingArguments, kind], prog=f"iwfit {command}", **options)
    for name in (one.name for one in fields(kind) if one.default is False):
        parser.add_argument(f"--no_{name}", dest=name, action="store_false", help=f"turn --{name} off")
    add_reading(parser)
    add_reading(parser, second, labelled=second == "source_")
    _add_configs(parser)
    parser.set_defaults(**dict.fromkeys(vars(parser.parse_args([]))))
    return parser


def parse(parser: ArgumentParser, argv: Sequence[str] | None) -> dict[str, Any]:
    """The flags that are given."""
    return {name: value for name, value in vars(parser.parse_args(argv)).items() if value is not None}


def _is_news(record: Any) -> bool:
    return not str(record.msg).startswith(("mtime may not", "The tokenizer has new PAD", "`loss_type=None`"))


def begin(given: dict[str, Any]) -> None:
    """Set up the process for a command with those flags."""
    plain_warnings()
    if "log_level" not in given:  # which keeps the bars for loading and saving a model, and routine notices
        logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))
        for handler in logging.get_logger().handlers:
            handler.addFilter(_is_news)
    if token := given.pop("hub_token", None):  # for downloads too, and out of every file that the job saves
        os.environ["HF_TOKEN"] = token
    for start, other in _NEEDS.items() if "target" in given else ():
        for name in (name for name in given if name.startswith(start) and other not in given):
            say(f"--{name} has no effect without --{other}.")
