"""From a command line to the flags that the user passed. It adds no defaults, since those depend on the model.

torch and transformers are imported within functions here, so that `--help` answers at once.
"""

import json
import os
import re
from argparse import SUPPRESS, ArgumentParser, HelpFormatter
from collections.abc import Callable, Sequence
from dataclasses import fields
from logging import LogRecord
from pathlib import Path
from typing import Any, NoReturn, get_args

from ..utils.messages import InputError, plain_console, say
from .flags import Flags, JobSettings

# What `--help` shows of a job's flags, in this order. A text stands where the flag's own does not suit a job.
_COMMON_FLAGS = {
    "target": None,
    "text_column": None,
    "label_column": None,
    "output_dir": "a new folder for the model; by default outputs/run-N",
    **dict.fromkeys(["model_name_or_path", "source", "general", "methods", "baseline", "seeds", "by", "dry_run"]),
    "folds": None,
    "keep_together": None,
    "num_train_epochs": "by default it suits the model and the number of rows",
    "learning_rate": "by default it suits the model",
    "max_seq_length": None,
    "max_train_samples": None,
    "rule": "how rows are weighted, such as uniform, soft_mixing or noise_robust",
    "class_weights": "balanced, LABEL=WEIGHT pairs, or one number a class",
    "group_column": "a column of groups, such as sources, on each of which the model should do well",
    "corrections": None,
    "resume_from_checkpoint": "true goes on with an interrupted job",
    "push_to_hub": "upload the model when it is trained",
    "hub_model_id": "the repository; by default the folder's name",
    "help_all": "show every flag",
}
_COMPARISON_HELP = {  # where it differs
    "output_dir": "a folder for the runs, which the same command goes on with; by default outputs/compare",
    **dict.fromkeys(["folds", "resume_from_checkpoint", "push_to_hub", "hub_model_id"], SUPPRESS),
}
# `add_argument` options for the config fields whose types and docstrings do not suit a flag.
_ARGUMENT_OPTIONS: dict[str, dict[str, Any]] = {
    "metric_bounds": {"type": float, "nargs": 2, "metavar": ("LOW", "HIGH")},
    "class_weights": {"nargs": "+", "help": _COMMON_FLAGS["class_weights"]},
    "weights_from": {"help": "an earlier job on the same rows: its hard rows count more", "metavar": "FOLDER"},
    "layer_groups": {"nargs": "+", "help": "module names, bottom to top; commas join several"},
    "freeze": {"type": str},
}
# The flags of transformers' run_classification.py. Each is another name for one of ours, ...
_SYNONYMS = {
    "train_file": "target",
    "dataset_name": "target",
    "dataset_config_name": "config_name",
    "text_column_names": "text_column",
    "label_column_name": "label_column",
    "metric_name": "metric_for_best_model",
    "token": "hub_token",
}
# ... or asks for what a job does anyway, ...
_NEEDLESS = (
    *("pad_to_max_length", "shuffle_train_dataset", "shuffle_seed", "overwrite_cache", "preprocessing_num_workers"),
    *("use_fast_tokenizer", "ignore_mismatched_sizes", "remove_columns", "text_column_delimiter"),
)
# ... or is refused, with this remedy.
_SPLIT_REMEDY = (
    "Name the splits train, validation and test, or pass files as --target, --validation_file, --test_file."
)
_REMEDIES = {
    "cache_dir": "Set the variable HF_HOME to that folder instead.",
    "model_revision": "Run `hf download MODEL --revision R --local-dir DIR`, and pass DIR as --model_name_or_path.",
    "tokenizer_name": "Save the model and that tokenizer in one folder, and pass it as --model_name_or_path.",
    "do_regression": "Pass --problem_type regression, or single_label_classification.",
    "overwrite_output_dir": "A job never overwrites a model. Choose another --output_dir, or delete that one.",
    **dict.fromkeys(["train_split_name", "validation_split_name", "test_split_name", "remove_splits"], _SPLIT_REMEDY),
}


def truth_value(word: str) -> bool:
    from transformers.hf_argparser import string_to_bool

    return string_to_bool(word)


def add_fields(parser: ArgumentParser, dataclass_type: type, title: str) -> None:
    """Add a flag for each field of a dataclass that has help, in its metadata or in the docstring's Args."""
    group = parser.add_argument_group(title)
    documented = dict(re.findall(r"(?ms)^        (\w+): (.*?)(?=^ {0,8}\S|\Z)", dataclass_type.__doc__ or ""))
    for field in fields(dataclass_type):
        types = get_args(field.type) or [field.type]
        options = {"help": documented.get(field.name, "").replace("%", "%%"), **field.metadata}
        options |= _ARGUMENT_OPTIONS.get(field.name, {})
        if not options["help"]:
            continue
        if bool in types:
            group.add_argument(f"--{field.name}", type=truth_value, nargs="?", const=True, **options)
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
            choices=["single_label_classification", "multi_label_classification", "regression"],
            help="whether a row has one class, several labels or a score",
        )
        add(f"--{prefix}split_column", help="a column that says train, validation or test; never guessed")
    add(f"--{prefix}encoding", help="such as utf-8 or cp1252")
    add(f"--{prefix}separator", help='one character, or "tab"')
    add(f"--{prefix}header", type=int, help="the header's row number, or 0 if there is none")
    add(f"--{prefix}sheet", help="a workbook's sheet")
    add(f"--{prefix}config_name", help="a Hub data set's configuration")


def _add_own_flags(parser: ArgumentParser, job_class: type[JobSettings], more: Sequence[type]) -> None:
    for settings_class in (job_class, *more):
        add_fields(parser, settings_class, f"the {job_class.command} command")
    add_read_options(parser)
    add_read_options(parser, f"{job_class.second_data_set}_", labelled=job_class.second_data_set == "source")


def _short_help(job_class: type[JobSettings], more: Sequence[type]) -> str:
    own = ArgumentParser()
    _add_own_flags(own, job_class, more)
    own_help = {action.dest: action.help for action in own._actions if action.help}  # noqa: SLF001
    parser = ArgumentParser(
        usage=f"iwfit {job_class.command} [flags]",
        description=job_class.description,
        add_help=False,
        formatter_class=lambda prog: HelpFormatter(prog, max_help_position=30),
    )
    common = parser.add_argument_group("the common flags")
    for name, text in (_COMMON_FLAGS | (_COMPARISON_HELP if job_class.command == "compare" else {})).items():
        if text or name in own_help:
            is_switch = name in ("dry_run", "push_to_hub", "help_all")
            value: dict[str, Any] = {"action": "store_true"} if is_switch else {"metavar": "X"}
            common.add_argument(f"--{name}", help=text or own_help[name], **value)
    return parser.format_help()


def job_parser(job_class: type[JobSettings], more: Sequence[type] = ()) -> ArgumentParser:
    """Return a parser for all of a job's flags, and for the fields of the dataclasses in `more`."""
    from transformers import HfArgumentParser, TrainingArguments

    from ..finetuning.config import FineTuningConfig
    from ..weighting.config import WeightingConfig

    parser = HfArgumentParser(
        TrainingArguments,
        prog=f"iwfit {job_class.command}",
        usage="%(prog)s [flags]",
        description=job_class.description,
        allow_abbrev=False,
        formatter_class=HelpFormatter,
    )
    # argparse would take a negative label, as in `--label_map -1=bad`, for a flag.
    parser._negative_number_matcher = re.compile(r"-\d")  # noqa: SLF001
    _add_own_flags(parser, job_class, more)
    add_fields(parser, WeightingConfig, "weighting")
    add_fields(parser, FineTuningConfig, "fine-tuning")
    parser.add_argument("--finetuning", choices=["recommended"], help="what has helped this task and model")
    parser.add_argument("--help_all", action="help", help=_COMMON_FLAGS["help_all"])
    synonyms = parser.add_argument_group("names from transformers' run_classification.py")
    for name, ours in _SYNONYMS.items():
        synonyms.add_argument(f"--{name}", help=f"the same as --{ours}")
    for name in (*_NEEDLESS, *_REMEDIES):
        parser.add_argument(f"--{name}", nargs="?", const="true", help=SUPPRESS)
    parser.set_defaults(**dict.fromkeys(vars(parser.parse_args([]))))  # so that `parse` can tell what was passed
    return parser


def parse(parser: ArgumentParser, argv: Sequence[str]) -> dict[str, Any]:
    """Return the flags that the user passed, by name."""
    flags = {name: value for name, value in vars(parser.parse_args(argv)).items() if value is not None}
    for name in ("label_column", "source_label_column"):
        if len(flags.get(name, [])) == 1:
            flags[name] = flags[name][0]
    return flags


def start_command(parser: ArgumentParser, argv: Sequence[str]) -> dict[str, Any]:
    """Parse the command line, set up the console and the Hub token, and return the flags that the user passed."""
    plain_console()
    flags = _in_our_names(parse(parser, argv))
    from transformers import logging

    if "log_level" not in flags:  # Hide transformers' routine notices, and its bars for loading and saving a model.
        logging.set_tqdm_hook(hidden_bar)
        for handler in logging.get_logger().handlers:
            handler.addFilter(_is_worth_showing)
    return flags


def hidden_bar(bar: Callable, args: tuple, options: dict[str, Any]) -> Any:
    return bar(*args, **options | {"disable": True})


def _is_worth_showing(record: LogRecord) -> bool:
    return not str(record.msg).startswith(("mtime may not", "The tokenizer has new PAD", "`loss_type=None`"))


def start_job(job_class: type[JobSettings], argv: Sequence[str], more: Sequence[type] = ()) -> dict[str, Any]:
    """Do `start_command` for a job. Its flags may also be in one JSON file."""
    if "--help" in argv or "-h" in argv:
        print(_short_help(job_class, more))
        raise SystemExit(0)
    if argv and argv[0].endswith(".json"):
        argv = [*_read_arguments(Path(argv[0])), *argv[1:]]
    return start_command(job_parser(job_class, more), argv)


def _read_arguments(path: Path) -> list[str]:
    try:
        return _as_command_line(json.loads(path.read_bytes()))
    except (ValueError, AttributeError) as error:
        raise InputError(f"{path} is no JSON object of flags ({error}). Pass a file of rows as --target.") from None


def _as_command_line(values: Flags) -> list[str]:
    argv = []
    for name, value in values.items():
        if isinstance(value, list | tuple):
            argv += [f"--{name}", *map(str, value)] if value else []
        elif value is not None:
            argv.append(f"--{name}={json.dumps(value) if isinstance(value, dict) else value}")
    return argv


def parse_values(job_class: type[JobSettings], values: Flags) -> dict[str, Any]:
    """Check and convert a job's flags from Python, as if they had been typed."""

    def refuse(message: str) -> NoReturn:
        raise InputError(f"{message}. `iwfit {job_class.command} --help_all` lists the flags.")

    parser = job_parser(job_class)
    parser.error = refuse  # type: ignore[method-assign]
    return _in_our_names(parse(parser, _as_command_line(values)))


def _in_our_names(flags: dict[str, Any]) -> dict[str, Any]:
    """Replace the flags of run_classification.py by ours, and move any Hub token to the environment."""
    if flags.get("model_revision") == "main":
        del flags["model_revision"]
    for name in flags.keys() & _REMEDIES:
        raise InputError(f"A job does not take --{name}. {_REMEDIES[name]}")
    if "config_name" in flags and flags.keys() & {"train_file", "dataset_name"}:
        raise InputError(
            "--config_name is the data set's configuration here, and not the model's. Pass the former as "
            "--dataset_config_name. For the latter, save it in the folder that you pass as --model_name_or_path."
        )
    if "text_column_names" in flags:
        flags["text_column_names"] = flags["text_column_names"].split(",")
    for name, ours in _SYNONYMS.items():
        if name in flags and ours in flags:
            raise InputError(f"--{name} is another name for --{ours}, which is given already. Pass only one.")
        if name in flags:
            flags[ours] = flags.pop(name)
    for name in sorted(flags.keys() & _NEEDLESS):
        del flags[name]
        say(f"--{name} has no effect, since a job sees to that itself.")
    token = flags.pop("hub_token", None)
    if token:  # In the environment, it serves downloads too and stays out of the saved files.
        os.environ["HF_TOKEN"] = token
    return flags
