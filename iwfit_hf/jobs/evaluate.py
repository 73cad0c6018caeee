"""`iwfit evaluate`: loads the models and the rows, and matches their labels by name."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import datasets
import numpy as np
from transformers import PreTrainedConfig

from ..data.loading import load_test_rows
from ..data.options import ReadOptions, require_column
from ..data.problems import PROBLEM_DESCRIPTIONS, REGRESSION, label_names, model_problem_type
from ..data.repeats import has_key_among, warn_of_overlap
from ..data.spelling import label_finder
from ..evaluation import findings
from ..evaluation.problems import PROBLEMS
from ..report.saved_rows import TEST_AS_GIVEN_FILE, saved_split
from ..utils.files import versioned_json, write_text
from ..utils.messages import InputError, listing, say, warn
from ..weighting.groups import read_groups
from . import backbones
from .heads import output_names
from .predict import InferenceSettings, Predictor
from .seen_texts import SeenTexts
from .settings import flag

FORMAT_VERSION = 1


@dataclass(frozen=True)
class EvaluationSettings(InferenceSettings):
    """The flags of `iwfit evaluate`."""

    against: str | None = flag("another model, to give the difference from", metavar="MODEL")
    by: str | None = flag("a column of groups: adds metrics for each, with the worst first", metavar="COLUMN")
    output: str | None = flag("a new file for all the metrics", metavar="F.json")


def _load_rows(model: str, file: str | None, options: ReadOptions, config: PreTrainedConfig) -> datasets.Dataset:
    """Read the file's test rows, or without a file those that the model's job has saved."""
    problem = model_problem_type(config)
    if options.problem_type not in (None, problem):
        raise InputError(f"{model} predicts {PROBLEM_DESCRIPTIONS[problem]}. Leave out --problem_type.")
    if file:
        columns = getattr(config, "iwfit_columns", {})
        as_trained = ReadOptions(columns.get("text"), columns.get("label"), columns.get("text_pair"))
        return load_test_rows(file, replace(options, problem_type=problem), as_trained)
    rows = saved_split(Path(model), "test")
    if rows is None:
        raise InputError(f"{model} has no test rows from an iwfit job. Name a labelled file after the model.")
    return rows


def _predict(model: str, config: PreTrainedConfig, rows: datasets.Dataset, settings: EvaluationSettings) -> np.ndarray:
    if getattr(config, "iwfit_columns", {}).get("text_pair") and "text_pair" not in rows.column_names:
        raise InputError(f"{model} was trained on pairs of texts. Name the second with --text_pair_column.")
    warn_of_overlap(SeenTexts.from_model(model).trained, rows, "scored", f"the training rows of {model}")
    table = rows.with_format("arrow")[:]
    texts = [table[column] for column in ("text", "text_pair") if column in table.column_names]
    return Predictor(model, config, settings).logits(texts, "the scored rows")


def _class_names(model: str, config: PreTrainedConfig, labels: list[str]) -> list[str]:
    """Return the names of the model's outputs, and check the rows' labels against them. Unnamed ones are numbered."""
    names = output_names(config)
    if names == [f"LABEL_{number}" for number in range(len(names))] and not any(map(label_finder(names), labels)):
        names = list(map(str, range(len(names))))
    unknown = [label for label in labels if not label_finder(names)(label)]
    if unknown and unknown == labels:
        raise InputError(
            f"The rows have the labels {listing(labels)}, and {model} has {listing(names)}. Check --label_column, or "
            "write the labels as the model does."
        )
    if unknown:
        warn(f"{model} does not know the label {listing(map(repr, unknown))}, so those rows count as wrong.")
    return names


def _add_names(names: list[str], more: list[str]) -> list[int]:
    """Append those of `more` that `names` lacks under any spelling, and return the index of each."""
    find = label_finder(names)
    more = [find(name) or name for name in more]
    names += [name for name in dict.fromkeys(more) if name not in names]
    return list(map(names.index, more))


def _score(
    model: str, configs: dict[str, PreTrainedConfig], rows: datasets.Dataset, settings: EvaluationSettings
) -> dict[str, Any]:
    """Compute all the model's metrics on those rows. `configs` has its config, and that of `--against`."""
    groups = None
    if settings.by:
        groups = read_groups(rows, require_column(rows.column_names, settings.by, "--by"))

    # The classes are those of the models and of the rows together.
    problem_type = model_problem_type(configs[model])
    names: list[str] = []
    labels = rows["label"][:]
    if problem_type == REGRESSION:
        columns = {name: _add_names(names, ["score"]) for name in configs}
        class_ids = {}
    else:
        present = np.unique(np.hstack(labels)).astype(int)
        present_names = [label_names(rows)[label] for label in present]
        columns = {name: _add_names(names, _class_names(name, configs[name], present_names)) for name in configs}
        class_ids = dict(zip(present, _add_names(names, present_names)))
    problem = PROBLEMS[problem_type](names)
    true = problem.references(labels, class_ids)
    logits = {name: np.full((len(rows), len(names)), -np.inf) for name in configs}  # for classes that a model lacks
    for name, config in configs.items():
        logits[name][:, columns[name]] = _predict(name, config, rows, settings)

    metrics = findings.model_metrics(problem, true, logits[model])
    unseen = ~has_key_among(rows, SeenTexts.from_model(model).trained)
    if unseen.any() and not unseen.all():
        predicted = problem.decode_logits(logits[model][unseen])
        metrics["unseen"] = {"samples": int(unseen.sum()), **problem.compute_metrics(true[unseen], predicted)}
    if groups is not None:
        metrics |= {"by": settings.by} | findings.group_metrics(problem, true, logits[model], groups)
    if settings.against:
        other_logits = logits[settings.against]
        against = {"model": settings.against} | findings.compare_models(problem, true, logits[model], other_logits)
        if groups is not None:
            worst = f"worst_group_{problem.main_metric}"
            against[worst] = findings.group_metrics(problem, true, other_logits, groups)[worst]
        metrics["against"] = against
    return metrics


def evaluate(model: str, file: str | None, settings: EvaluationSettings, options: ReadOptions) -> None:
    """Score the model on the file, or on its job's test rows, and print the metrics."""
    output = Path(settings.output) if settings.output else None
    if output and (output.exists() or output.suffix != ".json" or not output.parent.is_dir()):
        raise InputError(f"--output {output} must be a new .json file in a folder that exists.")
    models = filter(None, [model, settings.against])
    configs = {name: backbones.load_classifier_config(name, settings.trust_remote_code) for name in models}
    problem_type = model_problem_type(configs[model])
    for name, config in configs.items():
        if model_problem_type(config) != problem_type:
            other = PROBLEM_DESCRIPTIONS[model_problem_type(config)]
            raise InputError(
                f"{model} predicts {PROBLEM_DESCRIPTIONS[problem_type]}, and {name} {other}. Score each alone."
            )
        if problem_type == REGRESSION and config.num_labels > 1:
            raise InputError(f"{name} gives several scores a row, and a label column holds one. Use iwfit predict.")
    metrics = _score(model, configs, _load_rows(model, file, options, configs[model]), settings)
    uncorrected = None if file else saved_split(Path(model), "test", TEST_AS_GIVEN_FILE)
    if uncorrected is not None:
        metrics["as_given"] = _score(model, configs, uncorrected, settings)
    say("\n".join(["", *findings.format_metrics(metrics, model)]))
    if output:
        write_text(output, versioned_json(metrics, FORMAT_VERSION))
        say(f"\nWrote {output}")
