"""Each command's own flags, as frozen dataclasses. It imports nothing heavy, so that `--help` answers at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Self

from ..utils.messages import InputError

Flags = Mapping[str, Any]  # values by their flag's name


def flag(help: str, default: Any = None, **options: Any) -> Any:
    """Declare a dataclass field that is also a flag. `options` go to `ArgumentParser.add_argument`."""
    return field(default=default, metadata={"help": help, **options})


def select_fields(settings_class: type[Any], flags: Flags, prefix: str = "") -> dict[str, Any]:
    """Select the flags that are fields of that dataclass, and are not None."""
    values = {item.name: flags.get(prefix + item.name) for item in fields(settings_class) if item.init}
    return {name: value for name, value in values.items() if value is not None}


@dataclass(frozen=True)
class CheckedSettings:
    """A base class for settings that refuses negative numbers, and sizes of 0."""

    @classmethod
    def from_flags(cls, flags: Flags) -> Self:
        return cls(**select_fields(cls, flags))

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            least = 1 if name.startswith("max_") or name.endswith(("batch_size", "jobs")) else 0
            if type(value) in (int, float) and not least <= value < float("inf"):
                raise InputError(f"--{name} {value} must be a number of at least {least}.")


@dataclass(frozen=True)
class JobSettings(CheckedSettings):
    """The flags that all jobs share, beside those of `TrainingArguments`, the two configs and `ReadOptions`."""

    command: ClassVar[str]
    description: ClassVar[str]
    second_data_set: ClassVar[str]  # the flag for the data of the first stage, which also starts its reading flags

    target: str | None = flag("the labelled texts: a file, a folder or a Hub data set")
    validation_file: str | None = flag("the validation rows, if the target is one file of training rows")
    test_file: str | None = flag("the test rows, if the target is one file of training rows")
    model_name_or_path: str | None = flag("a Hub id or a folder")
    max_seq_length: int | None = flag("texts are cut to this many tokens")
    max_train_samples: int | None = flag("train on a stratified sample")
    max_eval_samples: int | None = flag("validate on a stratified sample")
    max_predict_samples: int | None = flag("test on a stratified sample")
    keep_together: str | None = flag(
        "rows with one value there stay in one split; none for no guess", metavar="COLUMN"
    )
    date_column: str | None = flag("take missing splits from the latest rows, rather than at random")
    date_format: str | None = flag("such as %%d/%%m/%%Y, where the dates are ambiguous")
    validation_from: str | None = flag("the first date of the validation split", metavar="DATE")
    test_from: str | None = flag("the first date of the test split", metavar="DATE")
    trust_remote_code: bool = flag("let a Hub model run its own code", False)
    corrections: Sequence[str] | None = flag(
        "tables of corrections to the target's rows", metavar="FILE", nargs="+", action="extend"
    )
    early_stopping_patience: int = flag("stop after this many epochs without a better validation; 0 never stops", 0)
    drop_overlap: bool = flag("keep the texts of scored rows out of training (the default)", True)
    calibrate: bool = flag("fit the probabilities to the validation rows (the default)", True)
    split_version: int = 2  # no flag: a resumed job must hold out the rows that it began with

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.validation_from or self.test_from) and not self.date_column:
            raise InputError("--validation_from and --test_from need a --date_column.")
        if (self.validation_file or self.test_file) and not self.target:
            raise InputError("--validation_file and --test_file need a --target, with the training rows.")


@dataclass(frozen=True)
class TransferSettings(JobSettings):
    command = "train"
    description = "Train a classifier on a target, after any pre-training on a source, and save a model folder."
    second_data_set = "source"

    model_name_or_path: str = flag("a Hub id, a folder, lstm or cnn; a small Hub encoder for a --target alone", "lstm")
    folds: int | None = flag("score by K folds, and train on every row; 0 holds rows out", metavar="K")
    source: str | None = flag("related labelled texts to pre-train on first")
    source_epochs: float | None = flag("4 for lstm, 2 for cnn, and 1 for transformers")
    max_source_samples: int | None = flag("pre-train on a stratified sample")
    word_vectors: str | None = flag("a GloVe-format file for a new lstm or cnn")
    pooling: str | None = flag("of a new lstm; mean by default", choices=["mean", "last", "max", "concat"])
    encoder_pooling: str = flag(
        "read an encoder by the mean of its tokens or by the first; by default as it was trained",
        "auto",
        choices=["auto", "mean", "first"],
    )
    label_map: Sequence[str] | None = flag(
        "pair labels of the source or model with the target's", metavar="OLD=NEW", nargs="+"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.source and self.target is None:
            raise InputError("--source needs a --target. To train on one data set alone, pass it as --target.")
        if self.folds == 1:
            raise InputError("--folds 1 would leave no rows to train on. Pass 2 or more, or 0 to hold rows out.")
        if self.pooling and self.model_name_or_path != "lstm":
            raise InputError("--pooling shapes a new LSTM. Use it with --model_name_or_path lstm.")
        if self.word_vectors and self.model_name_or_path not in ("lstm", "cnn"):
            raise InputError(
                f"--word_vectors would overwrite what {self.model_name_or_path} has learnt. Use it with lstm or cnn."
            )


@dataclass(frozen=True)
class ULMFiTSettings(JobSettings):
    command = "ulmfit"
    description = "Train a language model on general text, then on the target's text, and make a classifier of it."
    second_data_set = "general"

    general: str | None = flag("a corpus for stage one: a file, folder or Hub data set")
    model_name_or_path: str | None = flag("in place of --general: a saved stage, or a Hub language model")
    size: str = flag("the size of a new model, and the defaults for it", "small", choices=["small", "paper"])
    general_epochs: float | None = flag("the epochs of stage one")
    general_learning_rate: float | None = flag("the peak learning rate of stage one")
    general_dropout_multiplier: float | None = flag("scales the five dropouts in stage one")
    lm_epochs: float | None = flag("the epochs of stage two; 0 skips it")
    lm_learning_rate: float | None = flag("the peak learning rate of stage two")
    lm_batch_size: int | None = flag("the language model's batch size on each device")
    max_lm_samples: int | None = flag("use only so many texts in stage two")
    dropout_multiplier: float | None = flag("scales the five dropouts in stages two and three")
    bidirectional: bool = flag("train a backward model too, and save the pair as one", False)


@dataclass(frozen=True)
class RunSettings(TransferSettings):
    """The flags of `iwfit train`, and those that only a compared run has."""

    command = "compare"
    description = "Run several methods over several seeds, and say whether they differ."

    flip_labels: float | None = flag("make that share of training and validation labels wrong")
    flip_to: str = flag("any other class, or an adjacent one", "random", choices=["random", "neighbour"])
    by: str | None = flag("a column of groups, to report the worst; by default the --group_column", metavar="COLUMN")
    test_every_epoch: bool = flag("score the test rows after each epoch, for the figure", False)
    validation_only: bool = flag("score the validation rows in place of the test rows, for tuning", False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.flip_labels or 0) >= 1:
            raise InputError(f"--flip_labels {self.flip_labels} must be below 1. A fifth is 0.2.")
        if self.folds:
            raise InputError("A comparison pairs its methods on held-out rows. Leave out --folds.")


@dataclass(frozen=True)
class ComparisonSettings(CheckedSettings):
    """The flags that choose a comparison's runs. None of them changes a run's result."""

    methods: Sequence[str] = flag(
        "rules, stock, src_only, tgt_only or all; own flags follow, as in loss+epsilon=0", (), nargs="+"
    )
    baseline: str = flag("the method that the others are set against; uniform by default", "uniform")
    seeds: Sequence[int] = flag("how many seeds (5 by default), or a list; 7 7 is seed 7 alone", (), nargs="+")
    jobs: int | None = flag("how many runs at a time; by default one to a GPU, or else one to a core")
    dry_run: bool = flag("check the data and estimate the time, and train nothing", False)
    preset: str | None = flag("the paper's study, at that size", choices=["small", "paper"])
    data_dir: str | None = flag("for a preset: the folder with amazon, yelp-2015, yelp-2016 and yelp-2017")
    tables: Sequence[str] = flag("for a preset: run only these, of 1, 2, 4 to 11 and figure2", (), nargs="+")

    @property
    def seed_list(self) -> list[int]:
        """The seeds to run, or an empty list if `--seeds` was not passed."""
        if not all(0 <= seed < 2**32 for seed in self.seeds) or list(self.seeds) == [0]:
            raise InputError("--seeds with one number is a count, of at least 1. Several are seeds, such as 0 1 2.")
        return list(range(self.seeds[0])) if len(self.seeds) == 1 else sorted(set(self.seeds))


@dataclass(frozen=True)
class InferenceSettings(CheckedSettings):
    """The flags that `iwfit predict` and `iwfit evaluate` share."""

    batch_size: int = flag("64 by default", 64)
    max_seq_length: int | None = flag("by default the length used in training")
    trust_remote_code: bool = flag("let a Hub model run its own code", False)


@dataclass(frozen=True)
class PredictionSettings(InferenceSettings):
    output: str | None = flag("a new .csv, .tsv, .jsonl or .parquet file; by default NAME.predictions.csv")
    target_accuracy: float | None = flag("such as 0.95: adds needs_review, so that the other rows are that accurate")


@dataclass(frozen=True)
class EvaluationSettings(InferenceSettings):
    against: str | None = flag("another model, to give the difference from", metavar="MODEL")
    by: str | None = flag("a column of groups: adds metrics for each, with the worst first", metavar="COLUMN")
    keep_together: str | None = flag("rows with one value there count as one in the intervals", metavar="COLUMN")
    output: str | None = flag("a new file for all the metrics", metavar="F.json")


@dataclass(frozen=True)
class HubSettings(CheckedSettings):
    """The flags of `iwfit push`. A job passes its `TrainingArguments` instead, which have the same `hub_` fields."""

    hub_model_id: str | None = flag("the repository; by default the folder's name")
    hub_private_repo: bool | None = flag("false makes it public; by default a vocabulary of your words stays private")
    hub_revision: str | None = flag("a branch")
    hub_token: str | None = flag("by default that of `hf auth login`")
    trust_remote_code: bool = flag("let the folder's model run its own code", False)
