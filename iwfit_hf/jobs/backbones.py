"""Loads a saved or Hub model and its tokenizer, and explains why one cannot be loaded."""

import copy
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from tokenizers import Regex, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    logging,
)
from transformers.utils import cached_file, is_peft_available

from ..evaluation.problems import Problem, Scale, problem_for
from ..finetuning.config import is_word_model
from ..finetuning.mean_pooling import add_mean_layer, freeze_mean_layer, reads_mean
from ..history.history import LossHistory
from ..history.storage import PRIVATE_FOLDER
from ..models import LSTMConfig, TextCNNConfig
from ..utils.files import require_intact
from ..utils.messages import InputError, listing
from ..utils.workarounds import padding_position
from .heads import OUTPUT_LAYER, rescale

WORD_MODELS = {"lstm": LSTMConfig, "cnn": TextCNNConfig}


@dataclass(frozen=True)
class Backbone:
    """The model that a stage starts from."""

    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    labels: Sequence[str] = ()  # what the model's outputs have been trained for
    uses_adam: bool = False  # with L2 in the gradient, as in the paper, rather than AdamW

    @property
    def trained(self) -> Problem:
        """The problem that the model's outputs have been trained for. It has no outputs if they are random."""
        return replace(problem_for(self.model.config), output_names=self.labels)


class NotDownloaded(InputError):
    """A name is no folder, and the Hub did not give a model for it."""


@contextmanager
def _loading(name: str | Path) -> Iterator[None]:
    """Turn a loader's errors into an `InputError`, and hide its report on a new head unless --log_level asks."""
    level = logging.get_verbosity()
    logging.set_verbosity(logging.ERROR if level == logging.WARNING else level)
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        require_intact(sorted(Path(name).glob("*")), "Copy the model again.")  # the loaders' errors name no file
        if not isinstance(error, OSError | ValueError | ImportError):
            raise
        if Path(name).is_dir():
            raise InputError(f"The model in {name} cannot be loaded. {error}") from error
        raise NotDownloaded(
            f"{name} is no model folder, and did not load from the Hub. Check the name. {error}"
        ) from error
    finally:
        logging.set_verbosity(level)


def load_config(name: str, trust_remote_code: bool) -> PreTrainedConfig:
    """Load a model's config. For a folder with a PEFT adapter, it is that of the merged model."""
    if Path(name, PRIVATE_FOLDER, "job.json").exists() and not any(Path(name).glob("*config.json")):
        raise InputError(f"The job in {name} has not finished. Repeat its command with --resume_from_checkpoint true.")
    with _loading(name):
        if _is_adapter(name):
            return _merged_adapter(name, trust_remote_code).config
        return AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)


def _is_adapter(name: str | Path) -> bool:
    return Path(name, "adapter_config.json").exists()


def _merged_adapter(name: str | Path, trust_remote_code: bool) -> PreTrainedModel:
    """Load an adapter into its base model. Its folder has no config, so the labels' names come from its history."""
    if not is_peft_available():
        raise InputError(f"{name} holds an adapter, which needs PEFT. Install it with: pip install peft")
    from peft import AutoPeftModelForSequenceClassification, PeftConfig, PeftModel

    saved = load_file(Path(name, "adapter_model.safetensors"))
    heads = [tensor for key, tensor in saved.items() if OUTPUT_LAYER.search(key.removesuffix(".weight"))]
    if not heads:
        raise InputError(f'The adapter in {name} has no output layer. Train it with task_type="SEQ_CLS".')
    labels: dict[str, Any] = {"num_labels": len(heads[0])}
    names = LossHistory.load(name).notes.labels if Path(name, PRIVATE_FOLDER).exists() else None
    if names:
        labels["id2label"] = dict(enumerate(names))
    options: dict[str, Any] = labels | {"dtype": torch.float32, "trust_remote_code": trust_remote_code}
    record = Path(name).resolve().parent / PRIVATE_FOLDER / "job.json"
    if record.exists() and json.loads(record.read_bytes())["settings"].get("encoder_pooling") == "mean":
        # The adapter in a job's checkpoint names the encoder as it was before the job added the mean's layer.
        base_name = PeftConfig.from_pretrained(str(name)).base_model_name_or_path
        base = AutoModelForSequenceClassification.from_pretrained(base_name, **options)
        if not reads_mean(base.config):
            add_mean_layer(base)
        model = PeftModel.from_pretrained(base, name).merge_and_unload()
    else:
        model = AutoPeftModelForSequenceClassification.from_pretrained(name, **options).merge_and_unload()
    model.config.architectures = [type(model).__name__]
    return model


def is_word_model_name(name: str, trust_remote_code: bool) -> bool:
    """Whether the name stands for a new or a saved model of this package."""
    return name in WORD_MODELS or is_word_model(load_config(name, trust_remote_code))


def is_classifier(config: PreTrainedConfig) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or [])


def was_trained_by_mean(name: str) -> bool:
    """Whether the model's sentence-transformers config says that it is read by the mean of its tokens."""
    try:
        pooling = json.loads(Path(cached_file(name, "1_Pooling/config.json") or "").read_bytes())
    except OSError:
        return False
    old_style = [key for key, value in pooling.items() if key.startswith("pooling_mode_") and value]
    return pooling.get("pooling_mode") in ("mean", ["mean"]) or old_style == ["pooling_mode_mean_tokens"]


def load_classifier_config(name: str, trust_remote_code: bool) -> PreTrainedConfig:
    config = load_config(name, trust_remote_code)
    if not is_classifier(config):
        raise InputError(f"{name} is not a trained text classifier. Make one with iwfit train.")
    return config


def require_classes(checkpoint: str, wanted: Sequence[str]) -> None:
    """Refuse a checkpoint that has other classes. Its weights would load without an error."""
    path = Path(checkpoint, "config.json")
    id2label = json.loads(path.read_bytes()).get("id2label", {}) if path.exists() else {}
    saved = [id2label[class_id] for class_id in sorted(id2label, key=int)]
    if saved and saved != list(wanted):
        raise InputError(
            f"{path} has the labels {listing(saved)}, and the data now gives {listing(wanted)}. Resume with the "
            "data and the --problem_type that it was trained on, or start anew in another --output_dir."
        )


def new_classifier(config: PreTrainedConfig, trust_remote_code: bool) -> PreTrainedModel:
    """Build a classifier with random weights."""
    try:
        return AutoModelForSequenceClassification.from_config(config, trust_remote_code=trust_remote_code)
    except (ValueError, ImportError) as error:
        cause = str(error).partition("\n")[0]  # the rest lists every model type
        raise InputError(f"{config.name_or_path} cannot classify texts. Choose another model. {cause}") from error


def _max_positions(config: PreTrainedConfig, trust_remote_code: bool) -> int:
    """Return the number of tokens that the model can read."""
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    if not limit or limit < 0:  # XLNet has no limit, and says -1
        return 10**9
    with torch.device("meta"):
        position = padding_position(new_classifier(copy.deepcopy(config), trust_remote_code))
    return limit if position is None else limit - position - 1


def _split_special_pieces(tokenizer: PreTrainedTokenizerBase) -> None:
    """Cut text such as </s> in two. A Unigram model has it as a piece, whatever `split_special_tokens` says."""
    if not tokenizer.is_fast or not isinstance(tokenizer.backend_tokenizer.model, models.Unigram):
        return
    special = [token for token in tokenizer.all_special_tokens if token != tokenizer.unk_token]
    matched = [token for token in special if token in tokenizer.tokenize(token)]
    if matched:
        first_characters = "|".join(f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in matched)
        steps = [tokenizer.backend_tokenizer.pre_tokenizer, pre_tokenizers.Split(Regex(first_characters), "isolated")]
        tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(list(filter(None, steps)))


def load_saved_tokenizer(name: str | Path, trust_remote_code: bool = False) -> PreTrainedTokenizerBase:
    """Load a tokenizer as it was saved, except that a text which spells a special token stays text."""
    with _loading(name):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code, split_special_tokens=True)
    if len(tokenizer) <= len(tokenizer.all_special_tokens):  # which is what a folder without its files gives
        raise InputError(f"{name} has no vocabulary. Copy tokenizer.json and tokenizer_config.json there.")
    _split_special_pieces(tokenizer)
    return tokenizer


def load_tokenizer(
    name: str, config: PreTrainedConfig, max_length: int | None, trust_remote_code: bool
) -> PreTrainedTokenizerBase:
    """Load a tokenizer that can pad, and that cuts texts to `max_length` or else to its saved limit."""
    tokenizer = load_saved_tokenizer(name, trust_remote_code)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    if tokenizer.pad_token is None:
        raise InputError(f"The tokenizer of {name} has no token to pad with. Set its pad_token, and save it again.")
    positions = _max_positions(config, trust_remote_code)
    if max_length and max_length > positions:
        raise InputError(f"--max_seq_length {max_length} is more than {name} can read. Use at most {positions}.")
    tokenizer.model_max_length = max_length or min(tokenizer.model_max_length, positions)
    return tokenizer


def load_model(auto_class: type[Any], name: str | Path, trust_remote_code: bool) -> PreTrainedModel:
    """Load a model in full precision. Only its pooler and head may be missing, unless it was saved as a classifier."""
    with _loading(name):
        if _is_adapter(name):
            return _merged_adapter(name, trust_remote_code)
        model, loading_info = auto_class.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=trust_remote_code, output_loading_info=True
        )
    missing = sorted(loading_info["missing_keys"])
    if not is_classifier(model.config):
        missing = [key for key in missing if key.startswith(f"{model.base_model_prefix}.") and "pooler" not in key]
    if missing:
        raise InputError(
            f"{name} lacks the weights {listing(missing, max_items=3)} of {type(model).__name__}, which would be "
            "random. Copy the model again. If it was saved from a class of your own, use that class in Python."
        )
    if not Path(name).is_dir():
        model.config.iwfit_base_model = name  # for the card
    return model


def load_classifier(name: str | Path, tokenizer: PreTrainedTokenizerBase, trust_remote_code: bool) -> PreTrainedModel:
    model = load_model(AutoModelForSequenceClassification, name, trust_remote_code)
    if padding_position(model) is None:  # or else another id would shift the saved model's positions
        model.config.get_text_config().pad_token_id = tokenizer.pad_token_id  # a decoder finds a row's end by it
    if reads_mean(model.config):
        freeze_mean_layer(model)
    rescale(model, Scale())  # a checkpoint, or an early stage, may have standard units
    return model
