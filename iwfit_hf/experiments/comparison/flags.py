"""The flags that `iwfit compare` adds to the main job's, and the spelling of a method."""

import re
from argparse import ArgumentParser, ArgumentTypeError

from ...data.flipping import KINDS
from ...messages import listing, suggestion
from ...weighting.rules import RULES
from ..flags import add_switch, positive

NEED_SOURCE = ("src_only", "all")
METHODS = ("tgt_only", *NEED_SOURCE, "stock", *RULES)


def _share(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise ArgumentTypeError(f"{text} must be at least 0 and below 1. A fifth is 0.2")
    return float(text)


def add_study_flags(parser: ArgumentParser) -> None:
    """Those that choose the runs, and change no run's result."""
    add = parser.add_argument_group("the comparison").add_argument
    add("--methods", nargs="+", help=f"of {', '.join(METHODS)}; a method's own flags follow it, as in loss+epsilon=0")
    add("--baseline", help="the method that the others are set against; uniform by default")
    add("--seeds", nargs="+", help="how many seeds (5 by default), or a list; 7 7 is seed 7 alone")
    add("--jobs", type=positive, help="how many runs at a time; by default one to a GPU, or else one to a core")
    add("--dry_run", action="store_true", help="check the data and estimate the time, and train nothing")
    add("--preset", choices=["small", "paper"], help="the paper's study, at that size")
    add("--data_dir", help="for a preset: the folder with amazon, yelp-2015, yelp-2016 and yelp-2017")
    add("--tables", nargs="+", help="for a preset: run only these, of 1, 2, 4 to 11 and figure2")


def add_run_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("each compared run")
    group.add_argument("--flip_labels", type=_share, help="make that share of training and validation labels wrong")
    group.add_argument("--flip_to", choices=KINDS, default="random", help="any other class, or an adjacent one")
    add_switch(group, "test_every_epoch", "score the test rows after each epoch, for the figure")
    add_switch(group, "validation_only", "score the validation rows in place of the test rows, for tuning")


def split_list(words: list[str]) -> list[str]:
    return list(dict.fromkeys(part for word in words for part in re.split(r"[,\s]+", word) if part))


def split_methods(words: list[str]) -> list[str]:
    """Commas may part the methods, and may also lie within a method's own flags."""
    parts = (part for word in words for part in re.split(rf",\s*(?=$|{'|'.join(METHODS)})", word))
    return list(filter(None, parts))


def read_seeds(words: list[str]) -> list[int]:
    parts = split_list(words)
    if not all(part.isdecimal() and int(part) < 2**32 for part in parts):
        raise ValueError(f"--seeds {' '.join(words)} must be a count, such as 5, or a list, such as 0 1 2.")
    seeds = list(range(int(parts[0]))) if len(parts) == 1 and len(words) == 1 else sorted({*map(int, parts)})
    if not seeds:
        raise ValueError("--seeds with one number is a count. Give at least 1, or a list such as 0 1 2.")
    return seeds


def read_method(method: str) -> tuple[str, list[str]]:
    """`loss+epsilon=0+slanted_triangular` as its kind and its own command line."""
    kind, *own = re.split(r"\+(?=[a-z-])", method)
    if kind not in METHODS:
        raise ValueError(
            f'The method "{kind}" is unknown. Choose from: {listing(METHODS)}.{suggestion(kind, METHODS)}'
        )
    words = []
    for setting in own:
        name, _, value = setting.partition("=")
        words += [f"--{name.lstrip('-')}", *value.split()]
    return kind, words
