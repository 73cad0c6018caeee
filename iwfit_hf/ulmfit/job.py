"""The job of `iwfit ulmfit`, with the three stages of Howard and Ruder (2018).

A language model is trained on a general corpus, then fine-tuned on the target's texts, and then made a classifier.
"""

import copy
import random
from contextlib import suppress
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from transformers import PreTrainedModel, set_seed

from ..data.loading import load_corpus
from ..data.repeats import table_keys, text_keys
from ..evaluation.problems import Scale, problem_for
from ..finetuning.config import can_fit_head
from ..finetuning.layer_groups import find_layer_groups, frozen
from ..jobs import backbones, folder
from ..jobs.arguments import stage_arguments
from ..jobs.backbones import Backbone
from ..jobs.encoding import all_texts
from ..jobs.flags import Flags, ULMFiTSettings
from ..jobs.heads import rescale
from ..jobs.job import Job
from ..jobs.seen_texts import HELD_OUT, SeenTexts, held_out_keys
from ..jobs.settings import AUTO, Settings
from ..jobs.stages import classifier_arguments, save_stage, stage_results, train_stage
from ..jobs.target import Target, read_target, refuse_labels_without_training, with_label_defaults
from ..models import AWDLSTMConfig, AWDLSTMForCausalLM
from ..models.tokenizer import extend_vocabulary, train_word_tokenizer, warn_of_unknown_tokens
from ..trainer import InstanceWeightedTrainer
from ..utils.messages import InputError, counted, say
from ..utils.workarounds import is_sharded
from .language_model import (
    grow_embedding,
    is_masked,
    load_language_model,
    start_from_unigram,
    token_stream,
    train_language_model,
)

SIZES: dict[str, dict[str, int]] = {
    "small": {"vocab_size": 8000, "embedding_size": 96, "hidden_size": 128},
    "paper": {"vocab_size": 30_000, "embedding_size": 400, "hidden_size": 1150},
}
COMMON_DEFAULTS = {"rule": "uniform", "slanted_triangular": True, "gradual_unfreezing": True, "weight_decay": 0.01}
AWD_LSTM_DEFAULTS = {"learning_rate": 0.01, "lm_learning_rate": 0.004, "adam_beta1": 0.7, "adam_beta2": 0.99}
DEFAULTS: dict[str, dict[str, Any]] = {
    "small": {
        **AWD_LSTM_DEFAULTS,
        "general_epochs": 1.0,
        "general_learning_rate": 0.01,
        "general_dropout_multiplier": 0.1,
        "lm_epochs": 2.0,
        "learning_rate": 0.04,  # this and the next two were chosen on TREC's validation rows
        "num_train_epochs": 10.0,
        "dropout_multiplier": 0.2,
        "lm_batch_size": 16,
    },
    "paper": {
        **AWD_LSTM_DEFAULTS,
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
        "fit_head_first": AUTO,
    },
}


def default_decay(groups: int) -> float:
    """Return ULMFiT's 1/2.6, or for over five layer groups the decay with the same ratio of top to bottom rate."""
    return 2.6 ** -min(1, 4 / max(groups - 1, 1))


def ulmfit_settings(given: Flags, stored: Flags) -> Settings:
    """Complete the user's flags with the defaults that suit their model, or with a resumed job's `stored` ones."""
    general = given.get("general")
    trust = given.get("trust_remote_code", False)
    if "target" not in given:
        raise InputError("--target is needed: the labelled file, folder or Hub data set to classify.")
    if is_sharded(given):
        raise InputError("ULMFiT's rates and unfreezing need whole layers. Use DDP, not FSDP or DeepSpeed.")
    if general and given.get("model_name_or_path"):
        raise InputError("--general and --model_name_or_path both stand for stage one. Give one of them.")
    if general and (not Path(general).exists() or Path(general, "config.json").exists()):
        with suppress(InputError):  # it is then a Hub data set, or a mistake that reading it will name
            backbones.load_config(general, trust)
            given = {**given, "model_name_or_path": general, "general": None}
    name = given.get("model_name_or_path")
    is_awd_lstm = not name or isinstance(backbones.load_config(name, trust), AWDLSTMConfig)
    size = given.get("size", ULMFiTSettings.size) if is_awd_lstm else "transformer"
    return Settings.from_flags(ULMFiTSettings, given, COMMON_DEFAULTS | DEFAULTS[size], stored)


def _text_keys(texts: list[str]) -> np.ndarray:
    return table_keys(pa.table({"text": texts}))


def _without_held_out(texts: list[str], held_out: np.ndarray, name: str) -> list[str]:
    if not texts:
        return texts
    kept = list(compress(texts, ~pd.Series(_text_keys(texts)).isin(held_out)))
    if len(kept) < len(texts):
        say(f"Left out {len(texts) - len(kept):,} {name} texts that also appear in {HELD_OUT}")
    return kept


class ULMFiTJob(Job):
    """Train a language model on general text, fine-tune it on the target's text, and train a classifier on it.

    This is `iwfit ulmfit` step by step. It has the same methods as `TransferJob`.

    Example:
        ```python
        job = ULMFiTJob.from_command_line(["--general", "corpus.txt", "--target", "reviews.csv"])
        job.pretrain()  # trains both language models
        ```
    """

    _own_settings = ULMFiTSettings
    _complete_flags = staticmethod(ulmfit_settings)
    _language_models: dict[str, PreTrainedModel]  # by direction: "forward", and with --bidirectional "backward"

    def _prepare(self) -> tuple[Target, Backbone]:
        job = self._settings.job
        target = read_target(job.target, self._settings, job.model_name_or_path)
        refuse_labels_without_training(target, [])
        self._read_texts(target)
        set_seed(self.args.seed)
        if job.model_name_or_path:
            self._load_language_models(job.model_name_or_path)
        else:
            self._build_language_models()
        start = self._build_classifier("forward")
        with frozen(start.model, self._settings.finetuning.freeze):
            groups = find_layer_groups(start.model, self._settings.finetuning.layer_groups)
        decay = self._settings.finetuning.layerwise_lr_decay or default_decay(len(groups))
        say(f"{groups}\nEach group's learning rate is {decay:.3g} times that of the group above it.")
        fit_head_first = can_fit_head(start.model.config, pretrained=True)
        settings = self._settings.with_flags(layerwise_lr_decay=decay).with_defaults(fit_head_first=fit_head_first)
        self._settings, target = with_label_defaults(settings, target)
        return target, start

    def _read_texts(self, target: Target) -> None:
        """Collect the language model's texts. They include unlabelled and unsampled rows, but no held-out ones."""
        job = self._settings.job
        held_out = held_out_keys(target.unsampled) if job.drop_overlap else SeenTexts().test
        unlabelled = [text for part in target.unlabelled for text in part.to_pylist()]
        texts = [*all_texts(target.unsampled["train"]), *_without_held_out(unlabelled, held_out, "unlabelled")]
        count = min(job.max_lm_samples or len(texts), len(texts))
        self._texts = random.Random(self._settings.data_seed).sample(texts, count)
        self._corpus: list[str] = []
        if job.general:
            corpus, self._corpus_validation = load_corpus(job.general, self._settings.second_reading)
            self._corpus = _without_held_out(corpus, held_out, "general")
            if not self._corpus:
                raise InputError(f"Every text of {job.general} also appears in {HELD_OUT}. Choose another --general.")
        seen = target.seen.after_training_on(text_keys(target.splits["train"]))
        self._seen = seen.after_training_on(_text_keys(self._texts + self._corpus))

    def _build_language_models(self) -> None:
        job = self._settings.job
        if not job.general:
            say("There is no --general or --model_name_or_path, so the model starts from random weights.")
        stage_one = Path(self.args.output_dir, "_stages/general")
        if folder.is_finished(stage_one):
            self.tokenizer = backbones.load_saved_tokenizer(stage_one)
        else:
            texts = self._corpus or self._texts
            vocab_size = SIZES[job.size]["vocab_size"]
            self.tokenizer = train_word_tokenizer(texts, vocab_size, min_frequency=2, mark_boundaries=True)
        self.tokenizer.model_max_length = job.max_seq_length or 10**6
        options = SIZES[job.size] | {"vocab_size": len(self.tokenizer)}
        options |= {"bos_token_id": self.tokenizer.bos_token_id, "eos_token_id": self.tokenizer.eos_token_id}
        self._language_models = {
            direction: AWDLSTMForCausalLM(AWDLSTMConfig(direction=direction, **options))
            for direction in (["forward", "backward"] if job.bidirectional else ["forward"])
        }

    def _load_language_models(self, name: str) -> None:
        job = self._settings.job
        config = backbones.load_config(name, job.trust_remote_code)
        if backbones.is_classifier(config):
            raise InputError(f"{name} is a classifier. Start from its _stages/target, or pass it to iwfit train.")
        backward = Path(name, "backward")
        if job.bidirectional and not (backward / "config.json").exists():
            raise InputError(f"--bidirectional needs a backward model in {backward}. Train both with --general.")
        self.tokenizer = backbones.load_tokenizer(name, config, job.max_seq_length, job.trust_remote_code)
        self._language_models = {"forward": load_language_model(name, config, job.trust_remote_code)}
        if job.bidirectional:
            self._language_models["backward"] = load_language_model(str(backward), config, job.trust_remote_code)

    def _build_classifier(self, direction: str) -> Backbone:
        """Build a classifier with the weights of that direction's language model, and a new head."""
        job = self._settings.job
        language_model = self._language_models[direction]
        config = copy.deepcopy(language_model.config)
        config.pad_token_id = self.tokenizer.pad_token_id
        if isinstance(config, AWDLSTMConfig):
            config.dropout_multiplier = job.dropout_multiplier or 0.0
        if is_masked(config):  # for the pooler, which the language model lacks
            model = backbones.load_classifier(job.model_name_or_path, self.tokenizer, job.trust_remote_code)
        else:
            model = backbones.new_classifier(config, job.trust_remote_code)
        model.base_model.load_state_dict(language_model.base_model.state_dict(), strict=not is_masked(config))
        return Backbone(model, self.tokenizer)

    def pretrain(self) -> None:
        """Run stages one and two. With `--bidirectional`, the backward classifier is trained here too."""
        job = self._settings.job
        if job.general and job.general_epochs:
            self._run_language_stage("general", self._corpus, self._corpus_validation)
        if isinstance(self._language_models["forward"], AWDLSTMForCausalLM):
            self._add_target_words()
        warn_of_unknown_tokens(self.tokenizer, all_texts(self._target.splits["test"]), "the test rows")
        if job.lm_epochs:
            self._run_language_stage("target", self._texts, list(all_texts(self._target.splits["validation"])))
        if job.bidirectional:
            self._train_backward_classifier()
        set_seed(self.args.seed)
        self.model = self._build_classifier("forward").model

    def _run_language_stage(self, stage: str, train_texts: list[str], validation_texts: list[str]) -> None:
        """Train each direction's language model in the stage "general" or "target", or load it if that is done."""
        job = self._settings.job
        changes = {"num_train_epochs": job.lm_epochs, "learning_rate": job.lm_learning_rate}
        dropout_multiplier = job.dropout_multiplier
        seen = self._seen
        if stage == "general":
            seen = SeenTexts().after_training_on(_text_keys(train_texts))
            changes = {"num_train_epochs": job.general_epochs, "learning_rate": job.general_learning_rate}
            dropout_multiplier = job.general_dropout_multiplier
        self._stages.append(
            f"ULMFiT: trained as a language model on {len(train_texts):,} {stage} texts, for "
            f"{counted(changes['num_train_epochs'], 'epoch')}."
        )
        is_pretrained = bool(job.model_name_or_path or (stage == "target" and job.general))
        train = token_stream(self.tokenizer, train_texts)
        validation = token_stream(self.tokenizer, validation_texts)
        for direction, model in self._language_models.items():
            name = stage if direction == "forward" else f"{stage}/backward"
            args = stage_arguments(self.args, name, per_device_train_batch_size=job.lm_batch_size, **changes)
            if folder.is_finished(args.output_dir):
                trained = load_language_model(args.output_dir, model.config, job.trust_remote_code)
                self._language_models[direction] = trained
            else:
                if args.should_save:
                    seen.save(args.output_dir)
                title = f"{direction} language model" if job.bidirectional else "language model"
                say(f"Training the {title} on {len(train):,} tokens of {stage} text")
                if isinstance(model, AWDLSTMForCausalLM):
                    model.config.dropout_multiplier = dropout_multiplier
                decay = None
                if not is_pretrained:
                    start_from_unigram(model, train)
                elif not self._settings.finetuning.layer_groups:  # they name modules that only the classifier may have
                    decay = default_decay(len(find_layer_groups(model)))
                trainer, metrics = train_language_model(model, self.tokenizer, train, validation, args, decay)
                say(
                    f"  Validation perplexity is {metrics['perplexity']:.1f} (lower is better). Guessing by how "
                    f"common each word is gives {metrics['unigram_perplexity']:.1f}."
                )
                save_stage(trainer, metrics)
            self._results |= stage_results(args, f"{name.replace('/', '_')}_lm")

    def _add_target_words(self) -> None:
        """Add the words that repeat in the target to the vocabulary. A resumed job loads its vocabulary instead."""
        saved = folder.latest_saved(self.args, "target")
        if saved:
            self.tokenizer = backbones.load_saved_tokenizer(saved)
        else:
            vocab_size = SIZES[self._settings.job.size]["vocab_size"]
            word_ids = train_word_tokenizer(self._texts, vocab_size, min_frequency=2).get_vocab()
            extend_vocabulary(self.tokenizer, sorted(word_ids, key=lambda word: word_ids[word]))
        for model in self._language_models.values():
            grow_embedding(model, len(self.tokenizer))

    def _train_backward_classifier(self) -> None:
        args = stage_arguments(self.args, "backward_classifier", max_steps=self.args.max_steps)
        if folder.is_finished(args.output_dir):
            self._backward = backbones.load_classifier(args.output_dir, self.tokenizer, trust_remote_code=False)
            backbones.require_classes(args.output_dir, self._target.labels)
        else:
            if args.should_save:
                self._seen.save(args.output_dir)
            set_seed(args.seed)
            start = self._build_classifier("backward")
            self._backward = start.model
            say("Training the backward classifier")
            arguments = classifier_arguments(start, self._target, args, "Target")
            train_stage(arguments, weighting=self.weighting, finetuning=self.finetuning)
        self._results |= stage_results(args, "backward")

    def finish(self, trainer: InstanceWeightedTrainer, accuracy_before: float) -> dict[str, Any]:
        """Join the backward classifier, if there is one, to the forward one, and then finish as every job does."""
        if self._settings.job.bidirectional:
            self._results[f"forward_test_{problem_for(self.model.config).main_metric}"] = self.test_accuracy(trainer)
            rescale(self._backward, Scale.from_config(self.model.config))
            self.model.config.direction = "both"
            self.model.backward_model = self._backward.model.to(self.model.device)
            self.model.backward_classifier = self._backward.classifier.to(self.model.device)
        return super().finish(trainer, accuracy_before)
