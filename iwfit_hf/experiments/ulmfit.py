"""ULMFiT's three stages."""

import copy
import random
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import (
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    HfArgumentParser,
    set_seed,
)

from ..data.loading import load_corpus
from ..finetuning.freezing import frozen
from ..finetuning.groups import find_layer_groups
from ..messages import say
from ..models import AWDLSTMConfig, AWDLSTMForCausalLM, AWDLSTMForSequenceClassification
from ..models.tokenizer import extend_vocabulary, train_word_tokenizer
from ..trainer import InstanceWeightedTrainer
from . import backbones
from . import flags as flag_groups
from .encoding import all_texts
from .job import Job
from .language_modelling import grow_embedding, is_masked, start_from_unigram, token_stream, train_language_model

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


def _starting_model(flags: Namespace) -> str | None:
    """The model that stands in for stage one. `--general` may name one too, in place of a corpus."""
    if flags.general and flags.model_name_or_path:
        raise ValueError("--general and --model_name_or_path both stand for stage one. Give one of them.")
    if flags.general and (not Path(flags.general).exists() or Path(flags.general, "config.json").exists()):
        with suppress(ValueError):  # it is then a Hub data set, or a mistake that reading it will name
            backbones.open_config(flags.general, flags.trust_remote_code)
            return flags.general
    return flags.model_name_or_path


class ULMFiTJob(Job):
    """Train a language model on general text, fine-tune it on the target's text, and train a classifier on it."""

    _command = "iwfit ulmfit"

    @classmethod
    def _add_flags(cls, parser: HfArgumentParser) -> None:
        group = parser.add_argument_group("the language model")
        add = group.add_argument
        add("--general", help="a corpus for stage one: a file, folder or Hub data set")
        add("--model_name_or_path", help="in place of --general: a saved stage, or a Hub language model")
        add("--size", choices=list(SIZES), default="small", help="the size of a new model, and the defaults for it")
        add("--general_epochs", type=flag_groups.epochs, help="of stage one")
        add("--general_learning_rate", type=float, help="the peak of stage one")
        add("--general_dropout_multiplier", type=float, help="scales the five dropouts in stage one")
        add("--lm_epochs", type=flag_groups.epochs, help="of stage two; 0 skips it")
        add("--lm_learning_rate", type=float, help="the peak of stage two")
        add("--lm_batch_size", type=flag_groups.positive, help="lanes of text for each device")
        add("--max_lm_samples", type=flag_groups.positive, help="use only so many texts in stage two")
        add("--dropout_multiplier", type=float, help="scales the five dropouts in stages two and three")
        flag_groups.add_switch(group, "bidirectional", "train a backward model too, and save the pair as one")
        flag_groups.add_reading(parser, "general_", labelled=False)

    @classmethod
    def _defaults(cls, given: Namespace) -> dict[str, Any]:
        name = _starting_model(given)
        ours = not name or isinstance(backbones.open_config(name, given.trust_remote_code), AWDLSTMConfig)
        return COMMON | DEFAULTS[given.size if ours else "transformer"] | flag_groups.recipe_defaults(given, ours)

    def _prepare(self) -> None:
        flags = self._flags
        if flags.target is None:
            raise ValueError("--target is needed: the labelled file, folder or Hub data set to classify.")
        if name := _starting_model(flags):
            flags.model_name_or_path, flags.general = name, None
        self._load_target(flags.target)
        self._target.refuse_untaught_labels([])
        # Training rows outside the labelled sample count as unlabelled text. Validation and test rows never do.
        texts = list(all_texts(self._target.whole["train"]))
        texts += (text for part in self._target.unlabelled for text in part.to_pylist())
        self._texts = random.Random(self._data_seed).sample(texts, min(flags.max_lm_samples or len(texts), len(texts)))
        self._corpus = (
            load_corpus(flags.general, flag_groups.read_options(flags, "general_")) if flags.general else None
        )
        directions = ["forward", "backward"][: 1 + flags.bidirectional]
        self._language_models = (
            self._open_models(directions) if flags.model_name_or_path else self._new_models(directions)
        )
        with frozen(classifier := self._classifier(self._language_models[0]), self.finetuning.freeze):
            groups = find_layer_groups(classifier, self.finetuning.layer_groups)
        self.finetuning.layerwise_lr_decay = flags.layerwise_lr_decay or default_decay(len(groups))
        say(f"{groups}\nEach lower group learns at {self.finetuning.layerwise_lr_decay:.3g} times the rate above.")

    def _new_models(self, directions: list[str]) -> list[Any]:
        size = SIZES[self._flags.size]
        if not self._corpus:
            say("There is no --general corpus and no --model_name_or_path, so the model starts from random weights.")
        texts = self._corpus[0] if self._corpus else self._texts
        self.tokenizer = train_word_tokenizer(texts, size["vocab_size"], min_frequency=2, mark_boundaries=True)
        self.tokenizer.model_max_length = self._flags.max_seq_length or 10**6
        ids = {name: getattr(self.tokenizer, name) for name in ("bos_token_id", "eos_token_id")}
        fields = size | ids | {"vocab_size": len(self.tokenizer)}
        return [AWDLSTMForCausalLM(AWDLSTMConfig(direction=direction, **fields)) for direction in directions]

    def _open_models(self, directions: list[str]) -> list[Any]:
        flags, name = self._flags, self._flags.model_name_or_path
        config = backbones.open_config(name, flags.trust_remote_code)
        if backbones.is_classifier(config):
            raise ValueError(
                f"{name} is a classifier. Start from its _stages/target, or go on with it by iwfit train."
            )
        names = [name if direction == "forward" else str(Path(name, direction)) for direction in directions]
        if flags.bidirectional and not Path(names[1], "config.json").exists():
            raise ValueError(f"--bidirectional needs a backward model in {names[1]}. Train both with --general.")
        self.tokenizer = backbones.open_tokenizer(name, config, flags.max_seq_length, flags.trust_remote_code)
        options = {"trust_remote_code": flags.trust_remote_code, "dtype": "float32"}
        kind = AutoModelForMaskedLM if is_masked(config) else AutoModelForCausalLM
        return [kind.from_pretrained(one, **options) for one in names]

    def _classifier(self, language_model: Any) -> Any:
        config = copy.deepcopy(language_model.config)
        config.pad_token_id = self.tokenizer.pad_token_id
        if isinstance(config, AWDLSTMConfig):
            config.dropout_multiplier = self._flags.dropout_multiplier
        flags, masked = self._flags, is_masked(config)
        if masked:  # for the pooler, which the language model lacks
            model = backbones.open_classifier(flags.model_name_or_path, self.tokenizer, flags.trust_remote_code)
        else:
            model = AutoModelForSequenceClassification.from_config(config, trust_remote_code=flags.trust_remote_code)
        model.base_model.load_state_dict(language_model.base_model.state_dict(), strict=not masked)
        return model

    def _language_stage(
        self, stage: str, texts: tuple[list[str], list[str]], epochs: float, rate: float, dropout: float | None
    ) -> None:
        flags = self._flags
        train, held_out = (token_stream(self.tokenizer, part) for part in texts)
        pretrained = flags.model_name_or_path or (stage == "target" and self._corpus)
        settings = {
            "num_train_epochs": epochs,
            "learning_rate": rate,
            "per_device_train_batch_size": flags.lm_batch_size,
        }
        for backward, model in enumerate(self._language_models):
            folder = self._stage_folder(stage) / ("backward" * backward)
            if self._finished(folder):
                self._language_models[backward] = type(model).from_pretrained(folder)
            else:
                say(f"Training the {'backward ' * backward}language model on {len(train):,} tokens of {stage} text")
                if isinstance(model, AWDLSTMForCausalLM):
                    model.config.dropout_multiplier = dropout
                if not pretrained:
                    start_from_unigram(model, train)
                # --layer_groups names the classifier's modules, which a language model need not have.
                decay = default_decay(len(find_layer_groups(model))) if pretrained and not flags.layer_groups else None
                args = self._stage_args(folder, **settings)
                trainer, found = train_language_model(model, self.tokenizer, train, held_out, args, decay)
                say(f"Perplexity {found['perplexity']:.1f}; a unigram model's is {found['unigram_perplexity']:.1f}")
                self._save_stage(trainer, found)
            self._read_stage(folder, f"{stage}{'_backward' * backward}_lm")

    def pretrain(self) -> None:
        """Stages one and two. With `--bidirectional`, the backward classifier is trained here too."""
        flags = self._flags
        if self._corpus and flags.general_epochs:
            self._language_stage(
                "general",
                self._corpus,
                flags.general_epochs,
                flags.general_learning_rate,
                flags.general_dropout_multiplier,
            )
        if isinstance(self._language_models[0], AWDLSTMForCausalLM):
            words = train_word_tokenizer(self._texts, SIZES[flags.size]["vocab_size"], min_frequency=2).get_vocab()
            extend_vocabulary(self.tokenizer, sorted(words, key=words.__getitem__))
            for model in self._language_models:
                grow_embedding(model, len(self.tokenizer))
        if flags.lm_epochs:
            texts = (self._texts, list(all_texts(self._target.splits["validation"])))
            self._language_stage("target", texts, flags.lm_epochs, flags.lm_learning_rate, flags.dropout_multiplier)
        if flags.bidirectional:
            self._backward = self._backward_classifier()
        set_seed(self.args.seed)
        self.model = self._classifier(self._language_models[0])

    def _backward_classifier(self) -> Any:
        folder = self._stage_folder("backward_classifier")
        if self._finished(folder):
            self.model = AWDLSTMForSequenceClassification.from_pretrained(folder)
        else:
            set_seed(self.args.seed)
            self.model = self._classifier(self._language_models[1])
            label_ids = backbones.match_classes(self.model, [], self._target.labels, "Backward classifier")
            args = self._stage_args(folder, max_steps=self.args.max_steps)
            arguments = self._trainer_arguments(args, self._target.splits, label_ids, self._target.carried)
            trainer = InstanceWeightedTrainer(**arguments, weighting=self.weighting, finetuning=self.finetuning)
            self._save_stage(trainer, trainer.train().metrics)
        self._read_stage(folder, "backward")
        return self.model

    def finish(self, trainer: InstanceWeightedTrainer, accuracy_before: float) -> dict[str, Any]:
        if self._flags.bidirectional:
            self._results["forward_test_accuracy"] = self.test_accuracy(trainer)
            self.model.config.direction = "both"
            self.model.backward_model = self._backward.model.to(self.model.device)
            self.model.backward_classifier = self._backward.classifier.to(self.model.device)
        return super().finish(trainer, accuracy_before)
