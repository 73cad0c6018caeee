"""The main job: pre-train on a source, and fine-tune on a target."""

import tempfile
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import datasets
from transformers import AutoModelForSequenceClassification, TrainingArguments, set_seed

from ..data.labels import label_key
from ..data.loading import load_text_data
from ..data.problems import label_names
from ..data.repeats import text_keys, warn_of_overlap
from ..data.splits import complete_splits, sample
from ..data.synthetic import write_sample
from ..finetuning.config import FineTuningConfig
from ..finetuning.freezing import frozen
from ..finetuning.groups import find_layer_groups
from ..finetuning.recipe import is_word_model
from ..messages import say
from ..models import LSTMConfig, TextCNNConfig
from ..models.packing import POOLINGS
from ..models.tokenizer import train_word_tokenizer, warn_of_unknown_tokens
from ..models.vectors import load_word_vectors, vector_size
from . import backbones, folder, spelling
from .arguments import choose_metric, stage_arguments
from .backbones import Backbone
from .encoding import Labelled, all_texts
from .heads import checked_renames
from .job import Job
from .settings import Flags, Settings, TargetSettings, flag, read_options
from .stages import classifier_arguments, stage_results, train_stage
from .target import Target, read_target, refuse_untaught_labels

WORD_MODELS = {"lstm": LSTMConfig, "cnn": TextCNNConfig}
PAPER_DEFAULTS = {
    "learning_rate": 1e-3,
    "weight_decay": 1e-4,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0.0,
    "num_train_epochs": 5.0,
    "source_epochs": 2.0,
}
TRANSFORMER_DEFAULTS = {"learning_rate": 5e-5, "weight_decay": 0.01, "num_train_epochs": 3.0, "source_epochs": 1.0}


@dataclass(frozen=True)
class TransferSettings(TargetSettings):
    model_name_or_path: str = flag("lstm (the default), cnn, a Hub id or a folder", "lstm")
    source: str | None = flag("a file, folder or Hub data set to pre-train on")
    source_epochs: float | None = flag("4 for lstm, 2 for cnn, and 1 for transformers")
    max_source_samples: int | None = flag("pre-train on a stratified sample")
    word_vectors: str | None = flag("a GloVe-format file for a new lstm or cnn")
    pooling: str | None = flag("of a new lstm; mean by default", choices=POOLINGS)
    label_map: list[str] | None = flag("pair labels of the source or model with the target's", metavar="OLD=NEW")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.source and self.target is None:
            raise ValueError("--source needs a --target. To train on one data set alone, pass it as --target.")
        if self.pooling and self.model_name_or_path != "lstm":
            raise ValueError("--pooling shapes a new LSTM. Use it with --model_name_or_path lstm.")
        if self.word_vectors and (name := self.model_name_or_path) not in WORD_MODELS:
            raise ValueError(f"--word_vectors would overwrite what {name} has learnt. Use it with lstm or cnn.")

    @classmethod
    def completed(cls, given: Flags) -> Settings:
        name = given.get("model_name_or_path", cls.model_name_or_path)
        ours = name in WORD_MODELS or is_word_model(backbones.open_config(name, given.get("trust_remote_code", False)))
        slower = {"source_epochs": 4.0} if name == "lstm" else {}  # it learns more slowly than the CNN
        return Settings.completing(cls, given, (PAPER_DEFAULTS if ours else TRANSFORMER_DEFAULTS) | slower, ours)


def _read_source(source: str | Path, settings: Settings, target: Target) -> datasets.DatasetDict:
    data = load_text_data(source, read_options(settings.flags, "source_"), read_options(settings.flags))
    whole = complete_splits(data.splits, ["validation"], settings.data_seed)
    sizes = {"train": settings.own.max_source_samples, "validation": settings.own.max_eval_samples}
    splits = datasets.DatasetDict(
        {name: sample(whole[name], size, settings.data_seed) for name, size in sizes.items()}
    )
    warn_of_overlap(text_keys(splits["train"]), target.splits["test"], "test", "the source")
    return splits


def _opened_model(own: TransferSettings) -> Backbone:
    name, trust = own.model_name_or_path, own.trust_remote_code
    config = backbones.open_config(name, trust)
    tokenizer = backbones.open_tokenizer(name, config, own.max_seq_length, trust)
    if own.max_seq_length is None and tokenizer.model_max_length > 10**6:
        tokenizer.model_max_length = 512
    model = backbones.open_classifier(name, tokenizer, trust)
    return Backbone(model, tokenizer, backbones.classes(model) if backbones.is_classifier(config) else [])


def _new_model(own: TransferSettings, tokenizer: Any) -> Backbone:
    tokenizer.model_max_length = own.max_seq_length or 512
    sizes: dict[str, Any] = {"pooling": own.pooling} if own.pooling else {}
    if own.word_vectors:
        sizes["embedding_size"] = vector_size(own.word_vectors)
    config = WORD_MODELS[own.model_name_or_path](vocab_size=len(tokenizer), **sizes)
    model = AutoModelForSequenceClassification.from_config(config)
    if own.word_vectors:
        found = load_word_vectors(model, tokenizer, own.word_vectors)
        say(f"{found:,} of the {len(tokenizer):,} words have a pretrained vector")
    return Backbone(model, tokenizer)


def prepare(settings: Settings, saved: str | Path | None = None) -> tuple[Target, Labelled | None, Backbone]:
    """The target, the source and the starting model. A new model's vocabulary is that in `saved`, on a resume."""
    own, finetuning = settings.own, settings.finetuning
    with tempfile.TemporaryDirectory() as scratch:
        if own.target is None:
            say("No --target was given, so this runs on a generated, synthetic sample.")
        paths = write_sample(Path(scratch)) if own.target is None else (own.source, own.target)
        target = read_target(paths[1], settings)
        source = _read_source(paths[0], settings, target) if paths[0] and own.source_epochs else None
    set_seed(settings.flags["seed"])
    if own.model_name_or_path in WORD_MODELS:
        texts = chain.from_iterable(all_texts(splits["train"]) for splits in (source, target.splits) if splits)
        start = _new_model(own, backbones.saved_tokenizer(saved) if saved else train_word_tokenizer(texts))
        if not source:
            say(f"There is no source, so the {own.model_name_or_path} learns from the target alone.")
    else:
        start = _opened_model(own)

    earlier = [*start.labels, *(label_names(source["train"]) if source else [])]
    renames = checked_renames(spelling.pairs(own.label_map, "--label_map"), earlier, target.labels)
    earlier, known = [renames.get(label_key(name), name) for name in earlier], len(start.labels)
    refuse_untaught_labels(target, earlier)
    warn_of_unknown_tokens(start.tokenizer, all_texts(target.splits["test"]), "the test rows")
    with frozen(start.model, finetuning.freeze):
        if finetuning.layerwise_lr_decay or finetuning.gradual_unfreezing or finetuning.layer_groups:
            say(str(find_layer_groups(start.model, finetuning.layer_groups)))
    plain_adam = is_word_model(start.model.config) and settings.flags["optim"] is None
    spelt = {label_key(name): name for name in target.labels}
    labels = [spelt.get(label_key(name), name) for name in earlier[known:]]
    start = replace(start, labels=earlier[:known], plain_adam=plain_adam)
    return target, Labelled(source, labels, {}) if source else None, start


def pretrain(start: Backbone, source: Labelled, settings: Settings, args: TrainingArguments) -> tuple[Backbone, dict]:
    """Train on the source, unweighted, and keep the epoch that is best on its validation rows."""
    args, model = stage_arguments(args, "source", num_train_epochs=settings.own.source_epochs), start.model
    choose_metric(args, settings, source.problem)
    if folder.is_finished(args.output_dir):
        model = backbones.open_classifier(args.output_dir, start.tokenizer, settings.own.trust_remote_code)
    else:
        arguments = classifier_arguments(start, source, args, "Source")
        say(f"Pre-training on {len(source.splits['train']):,} source rows")
        finetuning = FineTuningConfig(skip_padding=settings.finetuning.skip_padding)
        train_stage(arguments, weighting="uniform", finetuning=finetuning)
    return replace(start, model=model, labels=backbones.classes(model)), stage_results(args, "source")


class Transfer(Job):
    def _prepare(self) -> tuple[Target, Backbone]:
        target, self._source, start = prepare(self._settings, folder.latest_saved(self.args, "source"))
        return target, start

    def pretrain(self) -> None:
        """Train on the source, if there is one."""
        if self._source:
            self._start, found = pretrain(self._backbone, self._source, self._settings, self.args)
            self.model, self._results = self._start.model, self._results | found

    def finish(self, trainer: Any, accuracy_before: float) -> dict[str, Any]:
        results = super().finish(trainer, accuracy_before)
        if self._settings.own.target is None:
            say("\nThe sample is synthetic, so these figures say nothing about real text. Pass --source and --target.")
        return results
