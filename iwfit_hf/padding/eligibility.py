"""Decides from a model's classes and config, without running it, whether its padding can be skipped."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from ..utils.workarounds import has_hooks, has_reentrant_checkpointing


@dataclass(frozen=True)
class Architecture:
    """What skipping padding needs to know of a `model_type`.

    Attributes:
        stack: The path from the backbone to its list of layers, or to its encoder if `by_groups`.
        causal: Whether it is a decoder, whose classifier reads a row's last token and not its first.
        by_groups: Whether the encoder runs once for each group of rows, because its layers cannot take packed tokens.
        backbone: The path from `AutoModel`'s class to the module that the heads call, if they bypass that class.
        key_and_value: The attention's two projections, where they are separate modules that nothing follows, and a
            classifier reads the first token alone. The last layer then computes only that token's state.
    """

    stack: str
    causal: bool = False
    by_groups: bool = False
    backbone: str = ""
    key_and_value: tuple[str, str] | None = None


BERT = Architecture("encoder.layer", key_and_value=("key", "value"))
LLAMA = Architecture("layers", causal=True)
GROUPED_ENCODER = Architecture("encoder", by_groups=True)

# tests/padding/test_architectures.py proves each entry.
# An entry's tokens must meet in attention alone, under a mask that depends only on padding and relative positions.
ARCHITECTURES = {
    "albert": GROUPED_ENCODER,
    "bert": BERT,
    "camembert": BERT,
    "deberta": GROUPED_ENCODER,
    "deberta-v2": GROUPED_ENCODER,
    "distilbert": Architecture("transformer.layer", key_and_value=("k_lin", "v_lin")),
    "electra": BERT,
    "ernie": BERT,
    "gemma": LLAMA,
    "gemma2": LLAMA,
    "gemma3_text": LLAMA,
    "gpt2": Architecture("h", causal=True),
    "gpt_neox": LLAMA,
    "granite": LLAMA,
    "llama": LLAMA,
    "mistral": LLAMA,
    "modernbert": Architecture("layers"),
    "mpnet": GROUPED_ENCODER,
    "olmo": LLAMA,
    "olmo2": LLAMA,
    "opt": Architecture("layers", causal=True, backbone="decoder"),
    "phi": LLAMA,
    "phi3": LLAMA,
    "qwen2": LLAMA,
    "qwen3": LLAMA,
    "roberta": BERT,
    "smollm3": LLAMA,
    "xlm-roberta": BERT,
}
STOCK_ATTENTIONS = ("sdpa", "eager")
PREFIX = "packed_"  # of the attention implementations that attention.py registers

# The modules that these libraries put into a listed architecture treat each token alone.
KNOWN_LIBRARIES = ("torch.nn.", "torch.distributed.", "transformers.", "peft.", "bitsandbytes.", "liger_kernel.")
TOKENWISE_ADAPTERS = ("LORA", "ADALORA", "IA3")
HOW_TO_DECLARE = "If it reads real tokens alone, set `ignores_padded_states = True` on the model"


class NeedsWholeBatches(Exception):
    """Says why skipping padding might change the result."""


class Head(Enum):
    """What reads the backbone's states."""

    CLASSIFIER = auto()  # one output a row
    TOKEN_CLASSIFIER = auto()
    MASKED_LM = auto()
    CAUSAL_LM = auto()
    DECLARED = auto()  # the user's own, with `ignores_padded_states`


HEAD_SUFFIXES = {
    "ForSequenceClassification": Head.CLASSIFIER,
    "ForMultipleChoice": Head.CLASSIFIER,
    "ForTokenClassification": Head.TOKEN_CLASSIFIER,
    "ForMaskedLM": Head.MASKED_LM,
    "ForCausalLM": Head.CAUSAL_LM,
    "GPT2LMHeadModel": Head.CAUSAL_LM,
}


def stock_attention_name(config: PreTrainedConfig) -> str:
    return (config._attn_implementation or "eager").removeprefix(PREFIX)  # noqa: SLF001 (it has no public getter)


def _unsharded(cls: type) -> type:
    """Return the class that a module had before FSDP2 gave it a subclass."""
    if any(base.__name__ == "FSDPModule" for base in cls.__bases__):
        return cls.__bases__[-1]
    return cls


def _task_model(model: nn.Module) -> nn.Module:
    """Return the model inside PEFT's wrapper, or the model itself."""
    if _unsharded(type(model)).__module__ == "peft.peft_model":
        return model.get_base_model()  # type: ignore[operator]
    return model


def _unknown_class(modules: Iterable[nn.Module]) -> str | None:
    classes = map(_unsharded, dict.fromkeys(map(type, modules)))
    return next((cls.__name__ for cls in classes if not cls.__module__.startswith(KNOWN_LIBRARIES)), None)


def find_head(model: nn.Module, modules: Sequence[nn.Module], custom_loss: bool) -> Head:
    """Return the kind of the model's head. Raise `NeedsWholeBatches` if it may read the states of padding."""
    try:
        return _stock_head(model, modules, custom_loss)
    except NeedsWholeBatches:
        if getattr(model, "ignores_padded_states", False):
            return Head.DECLARED
        raise


def _stock_head(model: nn.Module, modules: Sequence[nn.Module], custom_loss: bool) -> Head:
    unknown = _unknown_class(modules)
    if unknown:
        raise NeedsWholeBatches(f"{unknown} is not a class of transformers, and may read padding. {HOW_TO_DECLARE}")
    inner = _task_model(model)
    name = _unsharded(type(inner)).__name__
    head = next((head for suffix, head in HEAD_SUFFIXES.items() if name.endswith(suffix)), None)
    if head is None or not isinstance(inner, PreTrainedModel):
        raise NeedsWholeBatches(f"the head of {name} may read padding")
    if name.endswith("ForMultipleChoice") and getattr(inner.config, "summary_type", "first") != "first":
        raise NeedsWholeBatches(f"the head of {name} may read padding")
    # The setter of `loss_function` stores it there. The getter would log a warning for some stock classes.
    has_custom_loss_function = vars(inner).get("_loss_function") not in (None, *LOSS_MAPPING.values())
    if head is not Head.CLASSIFIER and (custom_loss or has_custom_loss_function):
        raise NeedsWholeBatches(f"the loss is computed outside the model, and may read padding. {HOW_TO_DECLARE}")
    return head


def find_backbones(modules: Sequence[nn.Module], fixed_passes: bool) -> list[PreTrainedModel]:
    """Return a model's backbones. Raise `NeedsWholeBatches` unless padding can be skipped in all of them."""
    backbones = []
    for module in modules:
        _check_adapters(getattr(module, "peft_config", {}).values())
        if not isinstance(module, PreTrainedModel):
            continue
        if module.config.model_type not in ARCHITECTURES:
            raise NeedsWholeBatches(f'"{module.config.model_type}" is not among the architectures that allow it')
        if len(set(getattr(module, "hf_device_map", {}).values())) > 1:
            raise NeedsWholeBatches("the model is spread over several devices")
        if _unsharded(type(module)).__name__ == MODEL_MAPPING_NAMES[module.config.model_type]:
            backbone = module.get_submodule(ARCHITECTURES[module.config.model_type].backbone)
            _check_backbone(backbone, fixed_passes)
            layers = backbone.get_submodule(ARCHITECTURES[module.config.model_type].stack)
            if _unknown_class(modules) and (unknown := _unknown_class(layers.modules())):
                raise NeedsWholeBatches(f"{unknown}, among the layers, is not a class of transformers")
            backbones.append(backbone)
    if not backbones:
        raise NeedsWholeBatches("the model has no backbone from transformers")
    return backbones


def reads_first_token_alone(model: nn.Module, backbone: PreTrainedModel, head: Head) -> bool:
    """Whether nothing can see the last layer's states of other tokens: neither the head nor a user's hook."""
    architecture = ARCHITECTURES[backbone.config.model_type]
    if head is not Head.CLASSIFIER or not architecture.key_and_value or getattr(backbone.config, "is_decoder", False):
        return False
    if getattr(model, "ignores_padded_states", False):
        return False
    encoder = backbone.get_submodule(architecture.stack.rpartition(".")[0])
    layers = backbone.get_submodule(architecture.stack)
    if has_reentrant_checkpointing([layers[-1]]):  # whose gradients reach only the tensors among a layer's arguments
        return False
    # A stock head's dense layers and dropout come after it has taken the first token.
    heads = [*backbone.children(), *_task_model(model).children()]
    readers = [module for module in heads if not isinstance(module, nn.Linear | nn.Dropout)]
    modules = {backbone, encoder, *layers[-1].modules(), *readers} - {backbone.embeddings}
    return not any(map(has_hooks, modules))


def _check_adapters(configs: Iterable[object]) -> None:
    for config in configs:
        kind = config.peft_type.value  # type: ignore[attr-defined]
        if getattr(config, "alora_invocation_tokens", None):
            kind = "aLoRA"
        if kind not in TOKENWISE_ADAPTERS:
            raise NeedsWholeBatches(f"the adapter ({kind}) may depend on where a token stands in the batch")


def _check_backbone(backbone: PreTrainedModel, fixed_passes: bool) -> None:
    config = backbone.config
    architecture = ARCHITECTURES[config.model_type]
    for setting in ("layerdrop", "chunk_size_feed_forward", "add_cross_attention"):
        if getattr(config, setting, None):
            raise NeedsWholeBatches(f"the config sets {setting}")
    if stock_attention_name(config) not in STOCK_ATTENTIONS:
        raise NeedsWholeBatches(f'the attention is "{stock_attention_name(config)}", and not "sdpa" or "eager"')
    if getattr(config, "reorder_and_upcast_attn", False) and stock_attention_name(config) == "eager":
        raise NeedsWholeBatches("the config sets reorder_and_upcast_attn, which bypasses the attention interface")
    if architecture.by_groups and fixed_passes:
        raise NeedsWholeBatches(
            f'"{config.model_type}" needs several passes for that, which sharding and DDP with reentrant '
            "checkpointing do not allow"
        )
