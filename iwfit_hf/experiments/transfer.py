"""The main job."""

import tempfile
from argparse import Namespace
from itertools import chain
from pathlib import Path
from typing import Any

import datasets
from transformers import AutoModelForSequenceClassification, HfArgumentParser

from ..data.labels import label_key
from ..data.loading import load_text_data
from ..data.repeats import text_keys, warn_of_overlap
from ..data.splits import complete_splits, sample
from ..data.synthetic import write_sample
from ..finetuning.freezing import frozen
from ..finetuning.groups import find_layer_groups
from ..finetuning.recipe import is_word_model
from ..messages import say
from ..models import LSTMConfig, TextCNNConfig
from ..models.packing import POOLINGS
from ..models.tokenizer import train_word_tokenizer
from ..models.vectors import load_word_vectors, vector_size
from ..trainer import InstanceWeightedTrainer
from . import backbones
from . import flags as flag_groups
from .encoding import all_texts
from .job import Job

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


class TransferJob(Job):
    """Pre-train on a source, fine-tune on a target with instance weights, and save a model folder."""

    _command = "iwfit train"

    @classmethod
    def _add_flags(cls, parser: HfArgumentParser) -> None:
        add = parser.add_argument_group("the model and the source").add_argument
        add("--model_name_or_path", default="lstm", help="lstm, cnn, a Hub id or a folder")
        add("--source", help="a file, folder or Hub data set to pre-train on")
        add("--source_epochs", type=flag_groups.epochs, help="4 for lstm, 2 for cnn, and 1 for transformers")
        add("--max_source_samples", type=flag_groups.positive, help="pre-train on a stratified sample")
        add("--word_vectors", help="a GloVe-format file for a new lstm or cnn")
        add("--pooling", choices=POOLINGS, help="of a new lstm; mean by default")
        add("--label_map", nargs="+", metavar="OLD=NEW", help="pair labels of the source or model with the target's")
        flag_groups.add_reading(parser, "source_")

    @classmethod
    def _defaults(cls, given: Namespace) -> dict[str, Any]:
        name = given.model_name_or_path
        ours = name in WORD_MODELS or is_word_model(backbones.open_config(name, given.trust_remote_code))
        defaults = (PAPER_DEFAULTS if ours else TRANSFORMER_DEFAULTS) | flag_groups.recipe_defaults(given, ours)
        if name == "lstm":  # which learns more slowly than the CNN
            return defaults | {"source_epochs": 4.0}
        return defaults

    def _prepare(self) -> None:
        flags = self._flags
        self._synthetic = flags.target is None
        if self._synthetic and flags.source:
            raise ValueError("--source needs a --target. To train on one data set alone, pass it as --target.")
        with tempfile.TemporaryDirectory() as folder:
            if self._synthetic:
                say("No --target was given, so this runs on a generated, synthetic sample.")
                flags.source, flags.target = write_sample(Path(folder))
            self._load_target(flags.target)
            self._source = self._load_source() if flags.source and flags.source_epochs else None
        self._build_model()
        earlier = [*self._known_labels, *(self._source["train"].features["label"].names if self._source else [])]
        label_map = flag_groups.pairs(flags.label_map, "--label_map")
        self._renames = backbones.checked_renames(label_map, earlier, self._target.labels)
        self._known_labels = self._renamed(self._known_labels)
        self._target.refuse_untaught_labels(self._renamed(earlier))
        with frozen(self.model, self.finetuning.freeze):
            if self.finetuning.layerwise_lr_decay or self.finetuning.gradual_unfreezing or flags.layer_groups:
                say(str(find_layer_groups(self.model, self.finetuning.layer_groups)))

    def _renamed(self, labels: list[str]) -> list[str]:
        return [self._renames.get(label_key(name), name) for name in labels]

    def _load_source(self) -> datasets.DatasetDict:
        flags = self._flags
        data = load_text_data(
            flags.source, flag_groups.read_options(flags, "source_"), flag_groups.read_options(flags)
        )
        splits = complete_splits(data.splits, ["validation"], self._data_seed)
        sizes = {"train": flags.max_source_samples, "validation": flags.max_eval_samples}
        source = datasets.DatasetDict(
            {name: sample(splits[name], size, self._data_seed) for name, size in sizes.items()}
        )
        warn_of_overlap(text_keys(source["train"]), self._target.splits["test"], "test", "the source")
        return source

    def _build_model(self) -> None:
        flags, name = self._flags, self._flags.model_name_or_path
        if flags.pooling and name != "lstm":
            raise ValueError("--pooling shapes a new LSTM. Use it with --model_name_or_path lstm.")
        if name not in WORD_MODELS:
            if flags.word_vectors:
                raise ValueError(f"--word_vectors would overwrite what {name} has learnt. Use it with lstm or cnn.")
            config = backbones.open_config(name, flags.trust_remote_code)
            self.tokenizer = backbones.open_tokenizer(name, config, flags.max_seq_length, flags.trust_remote_code)
            if flags.max_seq_length is None and self.tokenizer.model_max_length > 10**6:
                self.tokenizer.model_max_length = 512
            self.model = backbones.open_classifier(name, self.tokenizer, flags.trust_remote_code)
            if backbones.is_classifier(config):
                self._known_labels = [config.id2label[row] for row in range(config.num_labels)]
            self._plain_adam = is_word_model(config)
            return
        texts = chain.from_iterable(all_texts(data["train"]) for data in (self._source, self._target.splits) if data)
        self.tokenizer = train_word_tokenizer(texts)
        self.tokenizer.model_max_length = flags.max_seq_length or 512
        sizes: dict[str, Any] = {"pooling": flags.pooling} if flags.pooling else {}
        if flags.word_vectors:
            sizes["embedding_size"] = vector_size(flags.word_vectors)
        config = WORD_MODELS[name](vocab_size=len(self.tokenizer), **sizes)
        self.model, self._plain_adam = AutoModelForSequenceClassification.from_config(config), True
        if flags.word_vectors:
            found = load_word_vectors(self.model, self.tokenizer, flags.word_vectors)
            say(f"{found:,} of the {len(self.tokenizer):,} words have a pretrained vector")
        if not self._source:
            say(f"There is no source, so the {name} learns from the target alone.")

    def _adopt_source_labels(self) -> list[int]:
        """Give the model the source's classes, spelt as the target spells them, and return their ids."""
        assert self._source
        spelling = {label_key(name): name for name in self._target.labels}
        own = self._renamed(self._source["train"].features["label"].names)
        names = [spelling.get(label_key(name), name) for name in own]
        backbones.match_classes(self.model, self._known_labels, list(dict.fromkeys(names)), "Source")
        self._known_labels = list(self.model.config.id2label.values())
        return [self.model.config.label2id[name] for name in names]

    def pretrain(self) -> None:
        """Train on the source, unweighted, and keep the epoch that is best on its validation rows."""
        if not self._source:
            return
        folder = self._stage_folder("source")
        if self._finished(folder):
            self.model = backbones.open_classifier(str(folder), self.tokenizer, self._flags.trust_remote_code)
        else:
            args = self._stage_args(folder, num_train_epochs=self._flags.source_epochs)
            arguments = self._trainer_arguments(args, self._source, self._adopt_source_labels(), {})
            say(f"Pre-training on {len(self._source['train']):,} source rows")
            trainer = InstanceWeightedTrainer(**arguments, weighting="uniform")
            self._save_stage(trainer, trainer.train().metrics)
        self._known_labels = [self.model.config.id2label[row] for row in range(self.model.config.num_labels)]
        self._read_stage(folder, "source")

    def finish(self, trainer: InstanceWeightedTrainer, accuracy_before: float) -> dict[str, Any]:
        results = super().finish(trainer, accuracy_before)
        if self._synthetic:
            say("The sample is synthetic, so these figures say nothing about real text. Pass --source and --target.")
        return results
