"""`iwfit compare`: the flags of `iwfit train`, those of the comparison, and those of each method."""

import re
from argparse import ArgumentParser
from collections.abc import Sequence
from typing import Any

from ..compare.command import compare
from ..compare.planning import Plan
from ..compare.settings import ComparisonSettings, RunSettings
from ..jobs.settings import select_fields
from .flags import JobParser, add_fields, parse, start_command


def _method_flags(method: str, parser: ArgumentParser) -> dict[str, Any]:
    """Parse the flags that follow a method's name, as in `loss+epsilon=0+slanted_triangular`."""
    argv = []
    for setting in re.split(r"\+(?=[a-z])", method)[1:]:
        name, _, value = setting.partition("=")
        argv += [f"--{name}", *value.split()]
    return parse(parser, argv)


def plan(argv: Sequence[str]) -> Plan:
    description = "Run several methods over several seeds, and say whether they differ."
    parser = JobParser("compare", description, RunSettings, "source_")
    add_fields(parser, ComparisonSettings, "the comparison")
    flags = start_command(parser, argv)
    comparison = ComparisonSettings(**{name: flags.pop(name) for name in select_fields(ComparisonSettings, flags)})
    return Plan(
        comparison,
        flags,
        {method: _method_flags(method, parser) for method in [*comparison.methods, comparison.baseline]},
    )


def main(argv: Sequence[str]) -> None:
    compare(plan(argv))
