"""`iwfit compare`: the flags that it adds to the main job's, and the spelling of a method."""

import re
from argparse import ArgumentParser
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from ..comparison.command import compare
from ..comparison.planning import Plan
from ..comparison.settings import METHODS, RunSettings, Study
from . import flags


def _parser() -> ArgumentParser:
    about = "Run several methods over several seeds, and say whether they differ."
    parser = flags.job_parser("compare", about, RunSettings, "source_")
    add = parser.add_argument_group("the comparison").add_argument
    add("--methods", nargs="+", help=f"of {', '.join(METHODS)}; a method's own flags follow it, as in loss+epsilon=0")
    add("--baseline", help="the method that the others are set against; uniform by default")
    add("--seeds", nargs="+", help="how many seeds (5 by default), or a list; 7 7 is seed 7 alone")
    add("--jobs", type=flags.positive, help="how many runs at a time; by default one to a GPU, or else one to a core")
    add("--dry_run", action="store_const", const=True, help="check the data and estimate the time, and train nothing")
    add("--preset", choices=["small", "paper"], help="the paper's study, at that size")
    add("--data_dir", help="for a preset: the folder with amazon, yelp-2015, yelp-2016 and yelp-2017")
    add("--tables", nargs="+", help="for a preset: run only these, of 1, 2, 4 to 11 and figure2")
    return parser


def _list(words: list[str]) -> list[str]:
    return list(dict.fromkeys(part for word in words for part in re.split(r"[,\s]+", word) if part))


def _methods(words: list[str]) -> list[str]:
    """Commas may part the methods, and may also lie within a method's own flags."""
    return [part for word in words for part in re.split(rf",\s*(?=$|{'|'.join(METHODS)})", word) if part]


def _seeds(words: list[str]) -> list[int]:
    parts = _list(words)
    if not all(part.isdecimal() and int(part) < 2**32 for part in parts):
        raise ValueError(f"--seeds {' '.join(words)} must be a count, such as 5, or a list, such as 0 1 2.")
    seeds = list(range(int(parts[0]))) if len(parts) == 1 and len(words) == 1 else sorted({*map(int, parts)})
    if not seeds:
        raise ValueError("--seeds with one number is a count. Give at least 1, or a list such as 0 1 2.")
    return seeds


def _own_flags(method: str, parser: ArgumentParser) -> dict[str, Any]:
    """Those of `loss+epsilon=0+slanted_triangular`."""
    pairs = [setting.partition("=") for setting in re.split(r"\+(?=[a-z-])", method)[1:]]
    return flags.parse(
        parser, [word for name, _, value in pairs for word in (f"--{name.lstrip('-')}", *value.split())]
    )


def plan(argv: Sequence[str]) -> Plan:
    flags.begin(given := flags.parse(parser := _parser(), argv))
    study = {one.name: given.pop(one.name) for one in fields(Study) if one.name in given}
    readers: dict[str, Any] = {"methods": _methods, "seeds": _seeds, "tables": _list}
    study |= {name: read(study[name]) for name, read in readers.items() if name in study}
    own = {method: _own_flags(method, parser) for method in [*study.get("methods", []), study.get("baseline", "")]}
    return Plan(Study(**study, own_flags=own), given)


def main(argv: Sequence[str]) -> None:
    compare(plan(argv))
