"""The three problem types, under transformers' names for them."""

import datasets
from datasets.features.features import FeatureType
from transformers import PreTrainedConfig

SINGLE_LABEL = "single_label_classification"
MULTI_LABEL = "multi_label_classification"
REGRESSION = "regression"
PROBLEM_DESCRIPTIONS = {
    SINGLE_LABEL: "one class a row",
    MULTI_LABEL: "several labels a row",
    REGRESSION: "numeric scores",
}


def label_feature(problem: str, names: list[str]) -> FeatureType:
    """Return the `datasets` feature of a `label` column."""
    if problem == REGRESSION:
        return datasets.Value("float64")
    classes = datasets.ClassLabel(names=names)
    return classes if problem == SINGLE_LABEL else datasets.List(classes)


def dataset_problem_type(split: datasets.Dataset) -> str:
    """Return the problem type of a split, from its `label` feature."""
    label = split.features["label"]
    if hasattr(label, "names"):
        return SINGLE_LABEL
    return MULTI_LABEL if hasattr(label, "feature") else REGRESSION


def model_problem_type(config: PreTrainedConfig) -> str:
    return config.problem_type or (REGRESSION if config.num_labels == 1 else SINGLE_LABEL)


def label_names(split: datasets.Dataset) -> list[str]:
    """Return one name for each output that a model needs."""
    label = split.features["label"]
    return list(getattr(getattr(label, "feature", label), "names", ["score"]))
