"""The commands' flags. `TrainingArguments` brings its own."""

import json
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import fields
from typing import Any

from transformers.hf_argparser import string_to_bool

from ..data.options import ReadOptions
from ..finetuning import recipe
from ..finetuning.config import FineTuningConfig
from ..weighting.config import WeightingConfig
from ..weighting.rules import RULES


def positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise ArgumentTypeError(f"{text} must be a whole number of at least 1")
    return int(text)


def epochs(text: str) -> float:
    if not 0 <= float(text) < float("inf"):
        raise ArgumentTypeError(f"{text} must be a number of at least 0")
    return float(text)


def add_switch(group: Any, name: str, help: str, default: bool = False) -> None:
    """`--name`, `--name false` and `--no_name`, as with the flags of `TrainingArguments`."""
    group.add_argument(f"--{name}", type=string_to_bool, nargs="?", const=True, default=default, help=help)
    group.add_argument(f"--no_{name}", dest=name, action="store_false", default=default, help=f"turn --{name} off")


def add_reading(parser: ArgumentParser, prefix: str = "", labelled: bool = True) -> None:
    title = f"reading the {prefix[:-1]}, where it differs" if prefix else "reading data (each is guessed if not given)"
    add = parser.add_argument_group(title).add_argument
    add(f"--{prefix}text_column", nargs="+", help="a name, or a place counted from 1; several are joined")
    add(f"--{prefix}text_pair_column", help="the second text of a pair")
    if labelled:
        add(f"--{prefix}label_column", help="a name, or a place counted from 1")
    add(f"--{prefix}encoding", help="such as utf-8 or cp1252")
    add(f"--{prefix}separator", help='one character, or "tab"')
    add(f"--{prefix}header", type=int, help="the header's row number, or 0 if there is none")
    add(f"--{prefix}sheet", help="a workbook's sheet")
    add(f"--{prefix}config_name", help="a Hub data set's configuration")


def read_options(flags: Namespace, prefix: str = "") -> ReadOptions:
    given: dict[str, Any] = {field.name: getattr(flags, prefix + field.name, None) for field in fields(ReadOptions)}
    given.update(flag_prefix=prefix, prose=False)
    return ReadOptions(**given)


def add_target(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("the target").add_argument
    add("--target", help="a file, folder or Hub data set to fine-tune on")
    add("--max_seq_length", type=positive, help="texts are cut to this many tokens")
    add("--max_train_samples", type=positive, help="train on a stratified sample")
    add("--max_eval_samples", type=positive, help="validate on a stratified sample")
    add("--max_predict_samples", type=positive, help="test on a stratified sample")
    add("--date_column", help="take missing splits from the latest rows, rather than at random")
    add("--date_format", help="such as %%d/%%m/%%Y, where the dates are ambiguous")
    add("--validation_from", metavar="DATE", help="the first date of the validation split")
    add("--test_from", metavar="DATE", help="the first date of the test split")
    add("--trust_remote_code", action="store_true", help="let a Hub model run its own code")
    add_reading(parser)

    add = parser.add_argument_group("weighting").add_argument
    add("--rule", default="soft_mixing", help=f"one of {', '.join(RULES)}")
    add("--epsilon", type=float, help="added to the metric; by default a moving average of it")
    add("--burn_in_epochs", type=int, help="how long hard_mixing uses the loss")
    add("--metric_bounds", type=float, nargs=2, metavar=("LOW", "HIGH"), help="limits on metric + epsilon")
    add("--focal_gamma", type=float, default=2.0, help="the exponent of focal")
    add("--prediction_pull", type=float, default=0.0, help="toward a row's earlier predictions; 2 for wrong labels")
    add("--weight_column", help="a column of fixed weights")
    add("--class_weights", nargs="+", help="balanced, LABEL=WEIGHT pairs, or one number a class")
    add("--id_column", help="a column of ids for the loss history")

    group = parser.add_argument_group("fine-tuning")
    group.add_argument("--finetuning", choices=["recommended"], help="the best measured defaults for the flags below")
    group.add_argument("--adversarial", type=float, default=0.0, help="the radius of a second, perturbed pass")
    group.add_argument("--layerwise_lr_decay", type=float, help="each lower group's share of the rate above")
    add_switch(group, "slanted_triangular", "ULMFiT's schedule")
    add_switch(group, "gradual_unfreezing", "thaw the layer groups from the top")
    group.add_argument("--layer_groups", nargs="+", help="module names, bottom to top; commas join several")
    group.add_argument("--freeze", choices=["embedding", "encoder"], help="keep that part fixed")
    add_switch(group, "average_parameters", "evaluate and save a moving average of the parameters")
    add_switch(group, "skip_padding", "do no work on padding, where the result is the same (the default)", True)


def pairs(words: list[str] | None, flag: str) -> dict[str, str]:
    """`a=b c=d`, `a=b,c=d` or a JSON object."""
    if words and words[0].lstrip().startswith("{"):
        try:
            return {key: str(value) for key, value in json.loads(" ".join(words)).items()}
        except json.JSONDecodeError as error:
            raise ValueError(f"{flag} is not valid JSON ({error}). Pairs such as a=b c=d work too.") from None
    parts = [part for word in words or [] for part in (word.split(",") if word.count("=") > 1 else [word])]
    if wrong := [part for part in parts if "=" not in part]:
        raise ValueError(f"{flag} {wrong[0]} is no pair. Write pairs as a=b c=d.")
    return dict(part.rsplit("=", 1) for part in parts)


def _class_weights(words: list[str] | None) -> Any:
    if words is None or words == ["balanced"]:
        return words and "balanced"
    try:
        if "=" in words[0] or words[0].startswith("{"):
            return {label: float(weight) for label, weight in pairs(words, "--class_weights").items()}
        return [float(weight) for weight in " ".join(words).strip("[]").replace(",", " ").split()]
    except ValueError:
        raise ValueError(
            f"--class_weights {' '.join(words)} must be balanced, LABEL=WEIGHT pairs, or numbers."
        ) from None


def weighting_config(flags: Namespace) -> WeightingConfig:
    given: dict[str, Any] = {field.name: getattr(flags, field.name) for field in fields(WeightingConfig)}
    return WeightingConfig(**given | {"class_weights": _class_weights(flags.class_weights)})


def recipe_defaults(given: Namespace, word_model: bool) -> dict[str, Any]:
    """As defaults, the recipe's fields give way to single flags."""
    return recipe.changed_fields(recipe.recommended(word_model)) if given.finetuning else {}


def finetuning_config(flags: Namespace) -> FineTuningConfig:
    given: dict[str, Any] = {field.name: getattr(flags, field.name) for field in fields(FineTuningConfig)}
    given["layer_groups"] = flags.layer_groups and [group.split(",") for group in flags.layer_groups]
    return FineTuningConfig(**given)
