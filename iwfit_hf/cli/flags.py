"""Makes flags from dataclass fields. The parser has no defaults, since those depend on the model."""

import os
import re
from argparse import SUPPRESS, ArgumentParser, HelpFormatter, Namespace
from collections.abc import Sequence
from dataclasses import fields
from logging import LogRecord
from typing import Any, get_args

from transformers import HfArgumentParser, TrainingArguments, logging
from transformers.hf_argparser import string_to_bool

from ..data.problems import PROBLEM_DESCRIPTIONS
from ..finetuning.config import FineTuningConfig
from ..utils.messages import plain_warnings, say
from ..weighting.config import WeightingConfig
from ..weighting.rules import RULES

# What `--help` shows of a job's flags, in this order. `--help_all` shows every flag.
COMMON_FLAGS = [
    *("target", "text_column", "label_column", "output_dir", "model_name_or_path", "source", "general"),
    *("methods", "baseline", "seeds", "by", "dry_run"),
    *("num_train_epochs", "learning_rate", "per_device_train_batch_size", "max_seq_length", "max_train_samples"),
    *("rule", "class_weights", "group_column", "corrections", "resume_from_checkpoint"),
    *("push_to_hub", "hub_model_id", "help_all"),
]
# Replaces the help of TrainingArguments, whose defaults differ from a job's.
_JOB_HELP = {
    "output_dir": "a new folder for the model; by default outputs/run-N",
    "num_train_epochs": "by default, train until validation stops improving",
    "learning_rate": "by default 5e-5 for transformers, and 1e-3 for lstm and cnn",
    "per_device_train_batch_size": "32 by default",
    "resume_from_checkpoint": "true goes on with an interrupted job",
    "push_to_hub": "upload the model when it is trained",
    "hub_model_id": "the repository; by default the folder's name",
}
# `add_argument` options for the config fields whose types and docstrings do not suit a flag.
_ARGUMENT_OPTIONS: dict[str, dict[str, Any]] = {
    "metric_bounds": {"type": float, "nargs": 2, "metavar": ("LOW", "HIGH")},
    "class_weights": {"nargs": "+", "help": "balanced, LABEL=WEIGHT pairs, or one number a class"},
    "group_column": {"help": "a column of groups, such as sources: each pair of group and class counts alike"},
    "weights_from": {
        "help": "an earlier job on the same rows: those that were hard there count more",
        "metavar": "FOLDER",
    },
    "layer_groups": {"nargs": "+", "help": "module names, bottom to top; commas join several"},
    "rule": {"help": f"how rows are weighted, by default soft_mixing: {', '.join(RULES)}"},
    "metric_for_best_model": {"help": "the validation score that chooses the best epoch; accuracy for single labels"},
}
# A flag that starts with the key has no effect without the flag in the value.
_PREREQUISITES = {
    "source_": "source",
    "max_source_": "source",
    "general_": "general",
    "date_format": "date_column",
    "flip_to": "flip_labels",
}


def add_fields(parser: ArgumentParser, dataclass_type: type, title: str) -> None:
    """Add a flag for each field of a dataclass. Its help is in the field's metadata or the docstring's Args."""
    group = parser.add_argument_group(title)
    documented = dict(re.findall(r"(?ms)^        (\w+): (.*?)(?=^ {0,8}\S|\Z)", dataclass_type.__doc__ or ""))
    for field in fields(dataclass_type):
        types = get_args(field.type) or [field.type]
        options = {"help": documented.get(field.name), **field.metadata, **_ARGUMENT_OPTIONS.get(field.name, {})}
        if bool in types:
            group.add_argument(f"--{field.name}", type=string_to_bool, nargs="?", const=True, **options)
            group.add_argument(f"--no_{field.name}", dest=field.name, action="store_const", const=False)
        else:
            options.setdefault("type", next((number for number in (int, float) if number in types), str))
            group.add_argument(f"--{field.name}", **options)


def add_read_options(parser: ArgumentParser, prefix: str = "", labelled: bool = True) -> None:
    """Add the flags of `ReadOptions`, such as `--text_column`, or with a prefix `--source_text_column`."""
    title = f"reading the {prefix[:-1]}, where it differs" if prefix else "reading data (each is guessed if not given)"
    add = parser.add_argument_group(title).add_argument
    add(f"--{prefix}text_column", nargs="+", help="a name, or a place counted from 1; several are joined")
    add(f"--{prefix}text_pair_column", help="the second text of a pair")
    if labelled:
        add(f"--{prefix}label_column", nargs="+", help="a name, or a place counted from 1; or a column for each label")
        add(
            f"--{prefix}problem_type",
            choices=list(PROBLEM_DESCRIPTIONS),
            help=", or ".join(PROBLEM_DESCRIPTIONS.values()),
        )
        add(f"--{prefix}split_column", help="a column that says train, validation or test; never guessed")
    add(f"--{prefix}encoding", help="such as utf-8 or cp1252")
    add(f"--{prefix}separator", help='one character, or "tab"')
    add(f"--{prefix}header", type=int, help="the header's row number, or 0 if there is none")
    add(f"--{prefix}sheet", help="a workbook's sheet")
    add(f"--{prefix}config_name", help="a Hub data set's configuration")


class JobParser(HfArgumentParser):
    """Parses a job's flags: its settings, `TrainingArguments`, `WeightingConfig` and `FineTuningConfig`.

    `data_prefix` starts the flags for reading the job's second data set: "source_" or "general_".
    """

    def __init__(self, command: str, description: str, settings_class: type, data_prefix: str) -> None:
        options = {"description": description, "allow_abbrev": False, "formatter_class": HelpFormatter}
        super().__init__(TrainingArguments, prog=f"iwfit {command}", usage="%(prog)s [flags]", **options)
        add_fields(self, settings_class, "the data and the model")
        add_read_options(self)
        add_read_options(self, data_prefix, labelled=data_prefix == "source_")
        add_fields(self, WeightingConfig, "weighting")
        add_fields(self, FineTuningConfig, "fine-tuning")
        self.add_argument("--finetuning", choices=["recommended"], help="what has helped this task and model")
        self.add_argument("--help_all", action="store_true", default=SUPPRESS, help="show every flag")
        # With None as every default, `parse` can tell which flags the user passed.
        self.set_defaults(**dict.fromkeys(vars(super().parse_args([]))))
        for action in self._actions:
            action.help = _JOB_HELP.get(action.dest, action.help)

    def format_help(self) -> str:
        """Return the short help, with `COMMON_FLAGS` only."""
        formatter = HelpFormatter(self.prog, max_help_position=36)
        formatter.add_usage(self.usage, [], [])
        formatter.add_text(self.description)
        formatter.start_section("the common flags")
        for name in COMMON_FLAGS:
            for action in self._actions:
                if f"--{name}" in action.option_strings:
                    action.option_strings = [f"--{name}"]
                    action.metavar = action.metavar or "X"
                    formatter.add_argument(action)
        formatter.end_section()
        return formatter.format_help()

    def parse_args(self, args: Sequence[str] | None = None, namespace: Namespace | None = None) -> Namespace:
        parsed = super().parse_args(args, namespace)
        if "help_all" in parsed:
            print(super().format_help())
            self.exit()
        return parsed


def parse(parser: ArgumentParser, argv: Sequence[str] | None) -> dict[str, Any]:
    """Return the flags that the user passed, by name."""
    flags = {name: value for name, value in vars(parser.parse_args(argv)).items() if value is not None}
    for name in ("label_column", "source_label_column"):
        if len(flags.get(name, [])) == 1:
            flags[name] = flags[name][0]
    return flags


def start_command(parser: ArgumentParser, argv: Sequence[str] | None) -> dict[str, Any]:
    """Parse the command line, set up logging and the Hub token, and return the flags that the user passed."""
    flags = parse(parser, argv)
    plain_warnings()
    if "log_level" not in flags:  # Hide transformers' routine notices, and its bars for loading and saving a model.
        logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))
        for handler in logging.get_logger().handlers:
            handler.addFilter(_is_worth_showing)
    token = flags.pop("hub_token", None)
    if token:  # In the environment, it serves downloads too and stays out of the saved files.
        os.environ["HF_TOKEN"] = token
    for prefix, prerequisite in _PREREQUISITES.items():
        for name in flags:
            if name.startswith(prefix) and "target" in flags and prerequisite not in flags:
                say(f"--{name} has no effect without --{prerequisite}.")
    return flags


def _is_worth_showing(record: LogRecord) -> bool:
    return not str(record.msg).startswith(("mtime may not", "The tokenizer has new PAD", "`loss_type=None`"))
