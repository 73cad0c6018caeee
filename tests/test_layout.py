"""The package's layers, as docs/contributing.md draws them, and its declared dependencies."""

import ast
import configparser
import graphlib
import re
import sys
from collections import defaultdict
from importlib.metadata import packages_distributions
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parent.parent
LAYERS = [
    {"utils"},
    {"step.tasks", "data", "models", "checkpoints"},
    {"history", "padding"},
    {"weighting"},
    {"finetuning", "evaluation"},
    {"step", "hub"},
    {"trainer"},
    {"sft", "report"},
    {"jobs"},
    {"ulmfit", "compare", "classifier"},
    {"cli"},
    {"__init__", "__main__"},
]


def part(module):
    """The tasks' losses are a part of their own, since the rules and the history need them as well as the step."""
    return "step.tasks" if module.startswith("iwfit_hf.step.tasks") else module.split(".")[1]


def imports():
    for path in (ROOT / "iwfit_hf").rglob("*.py"):
        *package, name = path.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                relative = "." * node.level + (node.module or "") if isinstance(node, ast.ImportFrom) else None
                base = f"{resolve_name(relative, '.'.join(package))}." if relative else ""
                yield from ((".".join([*package, name]), base + one.name) for one in node.names)


def test_imports_run_one_way():
    level = {name: number for number, names in enumerate(LAYERS) for name in names}
    inner = [(module, imported) for module, imported in imports() if imported.startswith("iwfit_hf.")]
    across = [(module, imported) for module, imported in inner if part(module) != part(imported)]
    assert [pair for pair in across if level[part(pair[1])] > level[part(pair[0])]] == []

    needs = defaultdict(set)
    for module, imported in across:
        needs[part(module)].add(part(imported))
    assert {"step", "history"} <= needs["trainer"]
    graphlib.TopologicalSorter(needs).prepare()  # which raises on a cycle within a layer


def test_flags_are_parsed_in_one_place():
    parsers = {module for module, imported in imports() if re.search("^argparse|ArgumentParser", imported)}
    assert parsers == {"iwfit_hf.cli", "iwfit_hf.jobs.parsing"}


def test_every_imported_package_is_declared():
    def normal(name):
        return re.match(r"[\w-]+", name)[0].lower().replace("_", "-")

    (setup := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    extras = [setup["options.extras_require"][name] for name in ("deepspeed", "peft", "trl")]
    needed = "".join([setup["options"]["install_requires"], *extras])
    declared, providers = set(map(normal, needed.split())), packages_distributions()
    foreign = {imported.split(".")[0] for _, imported in imports()} - sys.stdlib_module_names - {"iwfit_hf"}
    assert {name for name in foreign if not declared & set(map(normal, providers.get(name, [name])))} == set()
    assert "torch" in foreign


def modules_that_compare(pattern):
    """The modules with a comparison, or a `match`, in which one side has that pattern."""
    found = set()
    for path in (ROOT / "iwfit_hf").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Compare | ast.MatchValue) and re.search(pattern, ast.unparse(node)):
                found.add(path.relative_to(ROOT / "iwfit_hf").with_suffix("").as_posix())
    return found


def test_only_the_problem_types_own_classes_ask_which_it_is():
    found = modules_that_compare(r"SINGLE_LABEL|MULTI_LABEL|REGRESSION|'regression'|_label_classification'")
    # A saved word model must run without this package, and so chooses its loss as transformers' own models do.
    assert found == {"step/tasks", "models/base", "models/awd_lstm"}


def test_only_a_formats_reader_knows_its_earlier_versions():
    found = modules_that_compare(r"version\w* [<>=!]=? \d|split_version|iwfit_temperature")
    assert found == {"history/storage", "report/rows", "jobs/migrations", "compare/storage"}
