"""The job of `iwfit train`: pre-train on a source data set, if there is one, and fine-tune on the target."""

import tempfile
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import datasets
from transformers import PreTrainedTokenizerBase, TrainingArguments, set_seed

from ..data.labels import label_names
from ..data.loading import load_text_data
from ..data.repeats import text_keys
from ..data.spelling import label_finder, label_key
from ..data.synthetic import write_sample
from ..evaluation.problems import output_names
from ..finetuning.config import FineTuningConfig, can_fit_head, is_word_model
from ..finetuning.layer_groups import find_layer_groups, frozen
from ..finetuning.mean_pooling import reads_mean
from ..finetuning.upper_layers import stored_states
from ..models.tokenizer import train_word_tokenizer, warn_of_unknown_tokens
from ..models.vectors import load_word_vectors, vector_size
from ..trainer import InstanceWeightedTrainer
from ..utils.messages import counted, say
from ..utils.workarounds import is_sharded, zero3_init_disabled
from . import backbones, defaults, folder
from .arguments import choose_metric, stage_arguments
from .backbones import WORD_MODELS, Backbone
from .encoding import Labelled, all_texts
from .flags import TransferSettings
from .heads import resolve_label_map
from .job import Job
from .seen_texts import HELD_OUT, SeenTexts, held_out_keys, without_texts
from .settings import AUTO, Settings, parse_pairs
from .stages import classifier_arguments, stage_results, train_stage
from .target import Target, read_target, refuse_labels_without_training, with_label_defaults

MAX_WORDS = 4096  # a new word model reads this many tokens of a text


@dataclass(frozen=True)
class Source(Labelled):
    """The data set that a job pre-trains on."""

    fit_head_first: bool = False


class Prepared(NamedTuple):
    settings: Settings  # with no flag left at `AUTO`
    target: Target
    source: Source | None
    start: Backbone


def _read_data(settings: Settings, folds_by_default: bool) -> tuple[Target, datasets.DatasetDict | None]:
    """Read the target, and the source's splits without the target's validation and test texts."""
    job = settings.job
    saved_model = None if job.model_name_or_path in (*WORD_MODELS, AUTO) else job.model_name_or_path
    with tempfile.TemporaryDirectory() as scratch:
        if job.target is None:
            say("No --target was given, so this runs on a generated, synthetic sample.")
        source_path, target_path = write_sample(Path(scratch)) if job.target is None else (job.source, job.target)
        target = read_target(target_path, settings, saved_model, folds_by_default)
        if not source_path or not job.source_epochs:
            return target, None
        data = load_text_data(source_path, settings.second_reading, settings.reading)

    splitter = settings.splitter
    whole = splitter.complete(data.splits, ["validation"])
    train = without_texts(whole["train"], held_out_keys(target.unsampled), "source", HELD_OUT, job.drop_overlap)
    splits = datasets.DatasetDict(
        train=splitter.sample(train, job.max_source_samples),
        validation=splitter.sample(whole["validation"], job.max_eval_samples),
    )
    target = replace(
        target,
        seen=target.seen.after_training_on(text_keys(splits["train"])),
        left_out=target.left_out | {"left_out_source_samples": len(whole["train"]) - len(train)},
        revisions=target.revisions | ({"source": data.revision} if data.revision else {}),
    )
    return target, splits


def _load_model(job: TransferSettings) -> Backbone:
    config = backbones.load_config(job.model_name_or_path, job.trust_remote_code)
    tokenizer = backbones.load_tokenizer(job.model_name_or_path, config, job.max_seq_length, job.trust_remote_code)
    if job.max_seq_length is None and tokenizer.model_max_length > 10**6:  # the model has no limit of its own
        tokenizer.model_max_length = 512
    model = backbones.load_classifier(job.model_name_or_path, tokenizer, job.trust_remote_code)
    return Backbone(model, tokenizer, output_names(model.config) if backbones.is_classifier(config) else [])


def _new_word_model(job: TransferSettings, tokenizer: PreTrainedTokenizerBase) -> Backbone:
    tokenizer.model_max_length = job.max_seq_length or 512
    options: dict[str, Any] = {"pooling": job.pooling} if job.pooling else {}
    if job.word_vectors:
        options["embedding_size"] = vector_size(job.word_vectors)
    config = WORD_MODELS[job.model_name_or_path](vocab_size=len(tokenizer), **options)
    model = backbones.new_classifier(config, trust_remote_code=False)
    if job.word_vectors:
        count = load_word_vectors(model, tokenizer, job.word_vectors)
        say(f"{count:,} of the {len(tokenizer):,} words have a pretrained vector")
    return Backbone(model, tokenizer)


def _starting_model(
    settings: Settings, target: Target, source_splits: datasets.DatasetDict | None, saved: str | Path | None
) -> tuple[Settings, Backbone]:
    """Build or load the model, and return it with the settings that say which it is and how it is read."""
    name = settings.job.model_name_or_path
    if name in WORD_MODELS:
        settings = settings.with_defaults(max_seq_length=MAX_WORDS)
        texts = chain.from_iterable(all_texts(splits["train"]) for splits in (source_splits, target.splits) if splits)
        tokenizer = backbones.load_saved_tokenizer(saved) if saved else train_word_tokenizer(texts)
        start = _new_word_model(settings.job, tokenizer)
        say(f"The {name} reads a text whole, up to {start.tokenizer.model_max_length:,} tokens (--max_seq_length).")
        if not source_splits:
            say(f"Without a --source to pre-train on, the {name} learns from the target's rows alone.")
    elif name == AUTO:
        name = defaults.choose_encoder(list(all_texts(settings.splitter.sample(target.splits["train"], 1000))))
        settings = settings.with_flags(model_name_or_path=name)
        with defaults.downloading(name):
            start = _load_model(settings.job)
    else:
        start = _load_model(settings.job)
    start = defaults.with_pooling(start, name, settings.job.encoder_pooling)
    return settings.with_defaults(encoder_pooling="mean" if reads_mean(start.model.config) else "first"), start


def prepare(settings: Settings, saved: str | Path | None = None) -> Prepared:
    """Read the data and load the starting model. On a resume, a new model takes its vocabulary from `saved`."""
    uses_recipe = defaults.uses_recipe(settings)
    target, source_splits = _read_data(settings, uses_recipe and not is_sharded(settings.training))
    set_seed(settings.seed)
    settings, start = _starting_model(settings, target, source_splits, saved)
    name = settings.job.model_name_or_path
    config = start.model.config

    # From here on, the model's and the source's labels have the target's names.
    source_labels = label_names(source_splits["train"]) if source_splits else []
    label_map = parse_pairs(settings.job.label_map, "label_map")
    renames = resolve_label_map(label_map, [*start.labels, *source_labels], target.labels)
    find_in_target = label_finder(target.labels)
    model_labels = [renames.get(label_key(label), label) for label in start.labels]
    source_labels = [renames.get(label_key(label)) or find_in_target(label) or label for label in source_labels]
    start = replace(start, labels=model_labels, uses_adam=is_word_model(config) and "optim" not in settings.training)
    refuse_labels_without_training(target, [*model_labels, *source_labels])
    scored_rows = target.splits.get("test", target.splits["train"])
    warn_of_unknown_tokens(start.tokenizer, all_texts(scored_rows), "the test rows")

    source = None
    trained = start.trained  # what the model's outputs will have been trained for when fine-tuning begins
    if source_splits:
        source = Source(source_splits, source_labels, {})
        is_allowed = settings.with_defaults(fit_head_first=True).finetuning.fit_head_first
        kept = set(chain(*source.problem.kept_outputs(trained).values()))
        source = replace(source, fit_head_first=is_allowed and not kept and not is_word_model(config))
        others = [label for output, label in enumerate(model_labels) if output not in kept] if kept else []
        trained = replace(source.problem, output_names=[*source_labels, *others])

    if uses_recipe:
        settings = settings.with_defaults(**defaults.recipe(settings, config, target))
    else:
        is_pretrained = source is not None or name not in WORD_MODELS
        has_new_outputs = not all(target.problem.kept_outputs(trained).values())
        settings = settings.with_defaults(fit_head_first=has_new_outputs and can_fit_head(config, is_pretrained))
    # Trust would take the rows of a neglected group for wrong ones.
    weighs_groups = target.weighting.group_column or target.weighting.weights_from
    has_trust = target.problem.task.has_margins and settings.finetuning.fit_head_first and not weighs_groups
    if has_trust and reads_mean(config) and defaults.is_default_encoder(name, config):
        settings = settings.with_defaults(rule="noise_robust")

    finetuning = settings.finetuning
    with frozen(start.model, finetuning.freeze):
        if finetuning.layerwise_lr_decay or finetuning.gradual_unfreezing or finetuning.layer_groups:
            say(str(find_layer_groups(start.model, finetuning.layer_groups)))
    return Prepared(*with_label_defaults(settings, target), source, start)


def pretrain(
    start: Backbone, source: Source, seen: SeenTexts, settings: Settings, args: TrainingArguments
) -> tuple[Backbone, dict]:
    """Train on the source, unweighted. Return the model of its best epoch, and the stage's results."""
    args = stage_arguments(args, "source", num_train_epochs=settings.job.source_epochs)
    choose_metric(args, settings, source.problem)
    model = start.model
    was_finished = folder.is_finished(args.output_dir)
    if not was_finished:
        if args.should_save:
            seen.save(args.output_dir)
        arguments = classifier_arguments(start, source, args, "Source")
        say(f"Pre-training on {len(source.splits['train']):,} source rows")
        skip_padding = settings.finetuning.skip_padding
        finetuning = FineTuningConfig(skip_padding=skip_padding, fit_head_first=source.fit_head_first)
        train_stage(arguments, weighting="uniform", finetuning=finetuning)
    if was_finished or is_sharded(settings.training):  # a sharded model cannot go to another trainer
        with zero3_init_disabled():
            model = backbones.load_classifier(args.output_dir, start.tokenizer, settings.job.trust_remote_code)
    return replace(start, model=model, labels=output_names(model.config)), stage_results(args, "source")


class TransferJob(Job):
    """Train a classifier on a target, after any pre-training on a source, and save a model folder.

    This is `iwfit train` step by step, for a script that builds the trainer itself.

    Example:
        ```python
        job = TransferJob.from_command_line(["--target", "reviews.csv", "--output_dir", "out"])
        job.pretrain()

        def build_trainer(arguments):
            return InstanceWeightedTrainer(**arguments, weighting=job.weighting, finetuning=job.finetuning)

        job.cross_validate(build_trainer)
        trainer = build_trainer(job.trainer_arguments())
        accuracy_before = job.test_accuracy(trainer)
        trainer.train(job.checkpoint)
        job.finish(trainer, accuracy_before)
        ```
    """

    _own_settings = TransferSettings
    _complete_flags = staticmethod(defaults.transfer_settings)

    def _prepare(self) -> tuple[Target, Backbone]:
        saved = folder.latest_saved(self.args, "source")
        self._settings, target, self._source, start = prepare(self._settings, saved)
        self._seen = target.seen.after_training_on(text_keys(target.splits["train"]))
        if self._settings.job.word_vectors:
            self._stages.append("Started from pre-trained word vectors.")
        if isinstance(self._settings.finetuning.freeze, int):
            stored_states(start.model)  # now, so that the folds' copies of the model share them
        return target, start

    def pretrain(self) -> None:
        """Train on the source, if there is one."""
        if self._source:
            self._start, results = pretrain(self._backbone, self._source, self._target.seen, self._settings, self.args)
            self.model = self._start.model
            self._results |= results
            rows = len(self._source.splits["train"])
            epochs = self._settings.job.source_epochs
            self._stages.append(f"Pre-trained on {rows:,} labelled source rows, for {counted(epochs, 'epoch')}.")

    def finish(self, trainer: InstanceWeightedTrainer, accuracy_before: float) -> dict[str, Any]:
        results = super().finish(trainer, accuracy_before)
        if isinstance(self.finetuning.freeze, int):
            stored_states(self.model).clear()
        if self._settings.job.target is None:
            say("\nThe sample is synthetic, so these figures say nothing about real text. Pass --source and --target.")
        return results
