"""ULMFiT's three stages."""

import copy
import random
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers import (
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    TrainingArguments,
    set_seed,
)

from ..data.loading import load_corpus
from ..finetuning.freezing import frozen
from ..finetuning.groups import find_layer_groups
from ..messages import say
from ..models import AWDLSTMConfig, AWDLSTMForCausalLM
from ..models.tokenizer import extend_vocabulary, train_word_tokenizer, warn_of_unknown_tokens
from . import backbones, folder
from .arguments import stage_arguments
from .backbones import Backbone
from .encoding import all_texts
from .heads import Scale, rescale
from .job import Job
from .language_modelling import grow_embedding, is_masked, start_from_unigram, token_stream, train_language_model
from .scores import METRICS
from .settings import Flags, Settings, TargetSettings, flag, read_options
from .stages import classifier_arguments, save_stage, stage_results, train_stage
from .target import Target, read_target, refuse_untaught_labels

SIZES: dict[str, dict[str, int]] = {
    "small": {"vocab_size": 8000, "embedding_size": 96, "hidden_size": 128},
    "paper": {"vocab_size": 30_000, "embedding_size": 400, "hidden_size": 1150},
}
COMMON = {
    "rule": "uniform",
    "slanted_triangular": True,
    "gradual_unfreezing": True,
    "weight_decay": 0.01,
}
AWD_LSTM = {"learning_rate": 0.01, "lm_learning_rate": 0.004, "adam_beta1": 0.7, "adam_beta2": 0.99}
DEFAULTS: dict[str, dict[str, Any]] = {
    "small": AWD_LSTM
    | {
        "general_epochs": 1.0,
        "general_learning_rate": 0.01,
        "general_dropout_multiplier": 0.1,
        "lm_epochs": 2.0,
        "learning_rate": 0.04,  # this and the next two were chosen on TREC's validation rows
        "num_train_epochs": 10.0,
        "dropout_multiplier": 0.2,
        "lm_batch_size": 16,
    },
    "paper": AWD_LSTM
    | {
        "general_epochs": 10.0,
        "general_learning_rate": 0.004,
        "general_dropout_multiplier": 1.0,
        "lm_epochs": 15.0,
        "num_train_epochs": 15.0,
        "dropout_multiplier": 1.0,
        "per_device_train_batch_size": 64,
        "lm_batch_size": 64,
    },
    "transformer": {
        "learning_rate": 1e-4,
        "lm_learning_rate": 5e-5,
        "lm_epochs": 1.0,
        "num_train_epochs": 4.0,
        "lm_batch_size": 8,
    },
}


def default_decay(groups: int) -> float:
    """ULMFiT's 1/2.6 spreads five groups' rates 46-fold. A deeper model gets that same spread."""
    return 2.6 ** -min(1, 4 / max(groups - 1, 1))


@dataclass(frozen=True)
class ULMFiTSettings(TargetSettings):
    general: str | None = flag("a corpus for stage one: a file, folder or Hub data set")
    model_name_or_path: str | None = flag("in place of --general: a saved stage, or a Hub language model")
    size: str = flag("the size of a new model, and the defaults for it", "small", choices=list(SIZES))
    general_epochs: float | None = flag("of stage one")
    general_learning_rate: float | None = flag("the peak of stage one")
    general_dropout_multiplier: float | None = flag("scales the five dropouts in stage one")
    lm_epochs: float | None = flag("of stage two; 0 skips it")
    lm_learning_rate: float | None = flag("the peak of stage two")
    lm_batch_size: int | None = flag("lanes of text for each device")
    max_lm_samples: int | None = flag("use only so many texts in stage two")
    dropout_multiplier: float | None = flag("scales the five dropouts in stages two and three")
    bidirectional: bool = flag("train a backward model too, and save the pair as one", False)

    @classmethod
    def completed(cls, given: Flags) -> Settings:
        general, trust = given.get("general"), given.get("trust_remote_code", False)
        if "target" not in given:
            raise ValueError("--target is needed: the labelled file, folder or Hub data set to classify.")
        if general and given.get("model_name_or_path"):
            raise ValueError("--general and --model_name_or_path both stand for stage one. Give one of them.")
        if general and (not Path(general).exists() or Path(general, "config.json").exists()):
            with suppress(ValueError):  # it is then a Hub data set, or a mistake that reading it will name
                backbones.open_config(general, trust)
                given = {**given, "model_name_or_path": general, "general": None}
        name = given.get("model_name_or_path")
        ours = not name or isinstance(backbones.open_config(name, trust), AWDLSTMConfig)
        size = given.get("size", cls.size) if ours else "transformer"
        return Settings.completing(cls, given, COMMON | DEFAULTS[size], ours)


@dataclass(frozen=True)
class LanguageModels:
    models: list[Any]  # the forward one, and then any backward one
    tokenizer: Any


def _new_models(own: ULMFiTSettings, texts: list[str], general: Path) -> LanguageModels:
    size = SIZES[own.size]
    if folder.is_finished(general):
        tokenizer = backbones.saved_tokenizer(general)
    else:
        tokenizer = train_word_tokenizer(texts, size["vocab_size"], min_frequency=2, mark_boundaries=True)
    tokenizer.model_max_length = own.max_seq_length or 10**6
    ids = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id")}
    fields, directions = size | ids | {"vocab_size": len(tokenizer)}, ["forward", "backward"][: 1 + own.bidirectional]
    return LanguageModels(
        [AWDLSTMForCausalLM(AWDLSTMConfig(direction=one, **fields)) for one in directions], tokenizer
    )


def _open_language_model(name: str | Path, config: Any, own: ULMFiTSettings) -> Any:
    kind = AutoModelForMaskedLM if is_masked(config) else AutoModelForCausalLM
    return backbones.open_model(kind, name, own.trust_remote_code)


def _opened_models(name: str, own: ULMFiTSettings) -> LanguageModels:
    config, backward = backbones.open_config(name, own.trust_remote_code), Path(name, "backward")
    if backbones.is_classifier(config):
        raise ValueError(f"{name} is a classifier. Start from its _stages/target, or go on with it by iwfit train.")
    if own.bidirectional and not (backward / "config.json").exists():
        raise ValueError(f"--bidirectional needs a backward model in {backward}. Train both with --general.")
    tokenizer = backbones.open_tokenizer(name, config, own.max_seq_length, own.trust_remote_code)
    names = [name, str(backward)][: 1 + own.bidirectional]
    return LanguageModels([_open_language_model(one, config, own) for one in names], tokenizer)


def classifier(start: LanguageModels, direction: int, own: ULMFiTSettings) -> Backbone:
    language_model, trust = start.models[direction], own.trust_remote_code
    config = copy.deepcopy(language_model.config)
    config.pad_token_id = start.tokenizer.pad_token_id
    if isinstance(config, AWDLSTMConfig):
        config.dropout_multiplier = own.dropout_multiplier or 0.0
    if masked := is_masked(config):  # for the pooler, which the language model lacks
        model = backbones.open_classifier(str(own.model_name_or_path), start.tokenizer, trust)
    else:
        model = AutoModelForSequenceClassification.from_config(config, trust_remote_code=trust)
    model.base_model.load_state_dict(language_model.base_model.state_dict(), strict=not masked)
    return Backbone(model, start.tokenizer)


def language_stage(
    start: LanguageModels, stage: str, texts: tuple[list[str], list[str]], settings: Settings, args: TrainingArguments
) -> tuple[LanguageModels, dict[str, Any]]:
    """`stage` is "general" or "target", and `texts` are those to train and to validate on."""
    own, models = settings.own, []
    results: dict[str, Any] = {}
    epochs, rate, dropout = {
        "general": (own.general_epochs, own.general_learning_rate, own.general_dropout_multiplier),
        "target": (own.lm_epochs, own.lm_learning_rate, own.dropout_multiplier),
    }[stage]
    changes = {"num_train_epochs": epochs, "learning_rate": rate, "per_device_train_batch_size": own.lm_batch_size}
    pretrained = own.model_name_or_path or (stage == "target" and own.general)
    train, held_out = (token_stream(start.tokenizer, part) for part in texts)
    for backward, model in enumerate(start.models):
        stage_args = stage_arguments(args, stage + "/backward" * backward, **changes)
        if folder.is_finished(stage_args.output_dir):
            model = _open_language_model(stage_args.output_dir, model.config, own)
        else:
            say(f"Training the {'backward ' * backward}language model on {len(train):,} tokens of {stage} text")
            if isinstance(model, AWDLSTMForCausalLM):
                model.config.dropout_multiplier = dropout
            if not pretrained:
                start_from_unigram(model, train)
            # --layer_groups names the classifier's modules, which a language model need not have.
            decayed = pretrained and not settings.finetuning.layer_groups
            decay = default_decay(len(find_layer_groups(model))) if decayed else None
            trainer, found = train_language_model(model, start.tokenizer, train, held_out, stage_args, decay)
            say(f"Perplexity {found['perplexity']:.1f}; a unigram model's is {found['unigram_perplexity']:.1f}")
            save_stage(trainer, found)
        models.append(model)
        results |= stage_results(stage_args, f"{stage}{'_backward' * backward}_lm")
    return replace(start, models=models), results


def with_words_of(texts: list[str], start: LanguageModels, size: str, saved: str | Path | None) -> LanguageModels:
    """Add the target's repeated words. On a resume, the vocabulary is that in `saved`."""
    tokenizer = backbones.saved_tokenizer(saved) if saved else start.tokenizer
    if not saved:
        words = train_word_tokenizer(texts, SIZES[size]["vocab_size"], min_frequency=2).get_vocab()
        extend_vocabulary(tokenizer, sorted(words, key=words.__getitem__))
    for model in start.models:
        grow_embedding(model, len(tokenizer))
    return replace(start, tokenizer=tokenizer)


class ULMFiT(Job):
    def _prepare(self) -> tuple[Target, Backbone]:
        settings, own, finetuning = self._settings, self._settings.own, self._settings.finetuning
        target = read_target(own.target, settings)
        refuse_untaught_labels(target, [])
        # Training rows outside the labelled sample count as unlabelled text. Validation and test rows never do.
        texts = [*all_texts(target.whole["train"]), *(text for part in target.unlabelled for text in part.to_pylist())]
        self._texts = random.Random(settings.data_seed).sample(
            texts, min(own.max_lm_samples or len(texts), len(texts))
        )
        self._corpus = load_corpus(own.general, read_options(settings.flags, "general_")) if own.general else None
        set_seed(self.args.seed)
        if own.model_name_or_path:
            self._models = _opened_models(own.model_name_or_path, own)
        else:
            if not self._corpus:
                say("There is no --general or --model_name_or_path, so the model starts from random weights.")
            general = Path(self.args.output_dir, "_stages/general")
            self._models = _new_models(own, self._corpus[0] if self._corpus else self._texts, general)
        start = classifier(self._models, 0, own)
        with frozen(start.model, finetuning.freeze):
            groups = find_layer_groups(start.model, finetuning.layer_groups)
        decay = finetuning.layerwise_lr_decay or default_decay(len(groups))
        say(f"{groups}\nEach lower group learns at {decay:.3g} times the rate above.")
        self._settings = settings.changed(layerwise_lr_decay=decay)
        return target, start

    def pretrain(self) -> None:
        """Stages one and two. With `--bidirectional`, the backward classifier is trained here too."""
        settings, own, models = self._settings, self._settings.own, replace(self._models, tokenizer=self.tokenizer)
        if self._corpus and own.general_epochs:
            models, found = language_stage(models, "general", self._corpus, settings, self.args)
            self._results |= found
        if isinstance(models.models[0], AWDLSTMForCausalLM):
            models = with_words_of(self._texts, models, own.size, folder.latest_saved(self.args, "target"))
        warn_of_unknown_tokens(models.tokenizer, all_texts(self._target.splits["test"]), "the test rows")
        if own.lm_epochs:
            texts = self._texts, list(all_texts(self._target.splits["validation"]))
            models, found = language_stage(models, "target", texts, settings, self.args)
            self._results |= found
        if own.bidirectional:
            self._backward = self._backward_classifier(models)
        set_seed(self.args.seed)
        self.model, self.tokenizer = classifier(models, 0, own).model, models.tokenizer

    def _backward_classifier(self, models: LanguageModels) -> Any:
        args = stage_arguments(self.args, "backward_classifier", max_steps=self.args.max_steps)
        if folder.is_finished(args.output_dir):
            model = backbones.open_classifier(args.output_dir, models.tokenizer, False)
            backbones.require_classes(args.output_dir, self._target.labels)
        else:
            set_seed(args.seed)
            start = classifier(models, 1, self._settings.own)
            arguments, model = classifier_arguments(start, self._target, args, "Backward classifier"), start.model
            train_stage(arguments, weighting=self.weighting, finetuning=self.finetuning)
        self._results |= stage_results(args, "backward")
        return model

    def finish(self, trainer: Any, accuracy_before: float) -> dict[str, Any]:
        if self._settings.own.bidirectional:
            self._results[f"forward_test_{METRICS[self._target.problem][0]}"] = self.test_accuracy(trainer)
            rescale(self._backward, Scale.of(self.model.config))
            self.model.config.direction = "both"
            self.model.backward_model = self._backward.model.to(self.model.device)
            self.model.backward_classifier = self._backward.classifier.to(self.model.device)
        return super().finish(trainer, accuracy_before)
