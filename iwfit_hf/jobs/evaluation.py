"""`iwfit evaluate`: opens the models and the rows, and matches their labels by name."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow.compute as pc
from accelerate import PartialState

from ..data.labels import label_key
from ..data.loading import load_test_rows
from ..data.options import ReadOptions
from ..data.problems import IN_WORDS, SCORES, SINGLE, label_names, model_problem
from ..data.repeats import text_keys, warn_of_overlap
from ..files import versioned_json, write_text
from ..messages import listing, say, warn
from ..models.tokenizer import warn_of_unknown_tokens
from ..report.rows import saved_split
from . import backbones, findings
from .encoding import all_texts
from .prediction import logits_of

FORMAT_VERSION = 1


@dataclass(frozen=True)
class EvaluationSettings:
    model: str
    file: str | None = None
    against: str | None = None
    output: str | None = None
    batch_size: int = 64
    max_seq_length: int | None = None
    trust_remote_code: bool = False


def _rows(given: EvaluationSettings, options: ReadOptions, config: Any) -> datasets.Dataset:
    problem, trained = model_problem(config), getattr(config, "iwfit_columns", {})
    if options.problem_type not in (None, problem):
        raise ValueError(f"{given.model} predicts {IN_WORDS[problem]}. Leave out --problem_type.")
    if given.file:
        usual = ReadOptions(trained.get("text"), trained.get("label"), trained.get("text_pair"))
        return load_test_rows(given.file, replace(options, problem_type=problem), usual)
    if (rows := saved_split(Path(given.model), "test")) is None:
        raise ValueError(f"{given.model} has no test rows from an iwfit job. Name a labelled file after the model.")
    return rows


def _outputs(name: str, config: Any, rows: datasets.Dataset, given: EvaluationSettings) -> np.ndarray:
    if getattr(config, "iwfit_columns", {}).get("text_pair") and "text_pair" not in rows.column_names:
        raise ValueError(f"{name} was trained on pairs of texts. Name the second with --text_pair_column.")
    if train := saved_split(Path(name), "train"):
        warn_of_overlap(text_keys(train), rows, "scored", f"the training rows of {name}")
    tokenizer = backbones.open_tokenizer(name, config, given.max_seq_length, given.trust_remote_code)
    model = backbones.open_classifier(name, tokenizer, given.trust_remote_code).to(PartialState().device)
    warn_of_unknown_tokens(tokenizer, all_texts(rows), "the scored rows")
    table = rows.with_format("arrow")[:]
    texts = [table[column] for column in ("text", "text_pair") if column in table.column_names]
    if not np.isfinite(outputs := logits_of(model, tokenizer, texts, given.batch_size).numpy()).all():
        raise ValueError(f"{name} gives outputs that are not finite. Train it again at a lower learning rate.")
    return outputs


def _places(names: list[str], among: list[str]) -> np.ndarray:
    """Where each name is, under that spelling or another, or -1."""
    places = {key(name): place for key in (label_key, str) for place, name in enumerate(among)}
    return np.array([places.get(name, places.get(label_key(name), -1)) for name in names], int)


def _classes(configs: dict[str, Any], rows: datasets.Dataset) -> tuple[list[str], np.ndarray]:
    """Those of the models and of the rows together, and the rows' labels among them."""
    own, labels = label_names(rows), rows.with_format("arrow", columns=["label"])[:]["label"]
    single = model_problem(next(iter(configs.values()))) == SINGLE
    ids = (labels if single else pc.list_flatten(labels)).to_numpy()
    met, names = [own[one] for one in np.unique(ids)], list[str]()
    for model, config in configs.items():
        known = backbones.output_names(config)
        unknown = [name for name, place in zip(met, _places(met, known)) if place < 0]
        if unknown == met and met:
            raise ValueError(
                f"The rows have the labels {listing(met)}, and {model} has {listing(known)}. Check --label_column, or "
                "write the labels as the model does."
            )
        if unknown:
            warn(f"{model} does not know the label {listing(map(repr, unknown))}, so those rows count as wrong.")
        names += [name for name, place in zip(known, _places(known, names)) if place < 0]
    names += [name for name, place in zip(met, _places(met, names)) if place < 0]
    if single:
        return names, _places(own, names)[ids]
    true = np.zeros((len(rows), len(names)))
    true[pc.list_parent_indices(labels).to_numpy(), _places(own, names)[ids]] = 1
    return names, true


def _spread_over(names: list[str], outputs: np.ndarray, config: Any) -> np.ndarray:
    """A class that the model lacks has the probability 0."""
    whole = np.full((len(outputs), len(names)), -np.inf, outputs.dtype)
    whole[:, _places(backbones.output_names(config), names)] = outputs
    return whole


def evaluate(given: EvaluationSettings, options: ReadOptions) -> None:
    output = given.output and Path(given.output)
    if output and (output.exists() or output.suffix != ".json" or not output.parent.is_dir()):
        raise ValueError(f"--output {output} must be a new .json file in a folder that exists.")
    models = [name for name in (given.model, given.against) if name]
    configs = {name: backbones.classifier_config(name, given.trust_remote_code) for name in models}
    problem, last = (model_problem(configs[name]) for name in (models[0], models[-1]))
    if problem != last:
        raise ValueError(
            f"{models[0]} predicts {IN_WORDS[problem]}, and {models[1]} {IN_WORDS[last]}. Score each alone."
        )
    if problem == SCORES and any(config.num_labels > 1 for config in configs.values()):
        raise ValueError("The model gives several scores a row, and a label column holds one. Use iwfit predict.")
    rows = _rows(given, options, configs[given.model])
    names, true = (["score"], np.array(rows["label"])) if problem == SCORES else _classes(configs, rows)
    outputs = {name: _outputs(name, config, rows, given) for name, config in configs.items()}
    if problem != SCORES:
        outputs = {name: _spread_over(names, found, configs[name]) for name, found in outputs.items()}
    found = findings.of_model(problem, outputs[given.model], true, names)
    if given.against:
        found["against"] = {"model": given.against} | findings.against(
            problem, outputs[given.model], outputs[given.against], true
        )
    say("\n".join(["", *findings.in_words(found, given.model)]))
    if output:
        write_text(output, versioned_json(found, FORMAT_VERSION))
        say(f"\nWrote {output}")
