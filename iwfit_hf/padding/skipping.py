"""The entry points, and the hooks that decide for each batch whether its padding is skipped."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedConfig, PreTrainedModel

from ..step.tasks import IGNORE_INDEX
from ..utils.messages import warn
from . import cpu
from .attention import BatchPlan, current_plan, grouping_rows, packing_dropout, packing_layers
from .eligibility import (
    ARCHITECTURES,
    HOW_TO_DECLARE,
    Head,
    NeedsWholeBatches,
    find_backbones,
    find_head,
    reads_first_token_alone,
)
from .planning import PackedBatch, may_pay, plan

MIN_PADDING_TO_WARN = 512  # positions in one batch. With fewer, there is little to be gained
# A language model's head runs on the packed sequence only if these are all the tensors that the model is given.
LANGUAGE_MODEL_INPUTS = {
    "input_ids",
    "inputs_embeds",
    "attention_mask",
    "position_ids",
    "token_type_ids",
    "labels",
    "num_items_in_batch",
}

_skippers: list["PaddingSkipper"] = []  # those that are installed
_warned_reasons: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


@contextmanager
def skipping_padding(
    model: nn.Module, *, fixed_passes: bool = False, custom_loss: bool = False, training: bool = False
) -> Iterator[None]:
    """Within this context, `model` skips padding wherever that leaves the results at real tokens unchanged.

    Where it might not, batches run whole, and one warning says why. Stay inside until the backward pass is over, since
    gradient checkpointing runs the layers again. Entering is cheap, and entering again from inside changes nothing.

    Args:
        model: A model without DDP's or DeepSpeed's wrapper. It may have PEFT's.
        fixed_passes: Whether each layer must run once for a batch, as when sharded, or under DDP with reentrant
            checkpointing.
        custom_loss: Whether a loss is computed from the logits outside the model, where it may read those of padding.
        training: Whether there will be a backward pass. It changes only the speed.
    """
    with ExitStack() as installed:
        if not getattr(model, "skips_padding", False) and all(skipper.model is not model for skipper in _skippers):
            _install(installed, model, fixed_passes, custom_loss, training)
        yield


def _install(installed: ExitStack, model: nn.Module, fixed_passes: bool, custom_loss: bool, training: bool) -> None:
    min_width = cpu.MIN_ONEDNN_WIDTH_IN_TRAINING if training else cpu.MIN_ONEDNN_WIDTH
    modules = list(model.modules())
    try:
        backbones = find_backbones(modules, fixed_passes)
        head = find_head(model, modules, custom_loss)
    except NeedsWholeBatches as reason:
        hook = partial(_warn_before_model, str(reason))
        installed.enter_context(model.register_forward_pre_hook(hook, with_kwargs=True))
        return
    for backbone in backbones:
        cpu.limit_onednn_caches()
        if all(skipper.backbone is not backbone for skipper in _skippers):
            first_token_only = not fixed_passes and reads_first_token_alone(model, backbone, head)
            rounds_up = backbone.config.hidden_size >= min_width
            installed.enter_context(PaddingSkipper(model, backbone, head, first_token_only, rounds_up).installed())
    if not fixed_passes and not custom_loss:  # which might take a second derivative
        installed.enter_context(cpu.using_onednn(modules, min_width))


@dataclass
class PackedLogits:
    """Describes logits of shape (1, tokens, vocabulary). Both fields are None if the logits have their usual shape."""

    labels: Tensor | None = None  # (1, tokens), to be read as the model reads its own
    rows: Tensor | None = None  # (tokens,): the row of the batch that each token is from


@contextmanager
def packed_logits() -> Iterator[PackedLogits]:
    """Within this context, a language model that skips padding and is given labels may return packed logits.

    Padding them again takes more time and memory than the layers of a small model do. The loss is the same either way.
    The object that is yielded describes the latest call of the model.
    """
    description = PackedLogits()
    skippers = {skipper: skipper.packed_logits for skipper in _skippers}
    for skipper in skippers:
        skipper.packed_logits = description
    try:
        yield description
    finally:
        for skipper, before in skippers.items():
            skipper.packed_logits = before


@dataclass(eq=False)
class PaddingSkipper:
    """The hooks on a model and on one of its backbones."""

    model: nn.Module
    backbone: PreTrainedModel
    head: Head
    first_token_only: bool  # whether the last layer computes each row's first token alone
    rounds_up: bool  # whether a few tokens of padding are kept, to make the number of tokens a round one

    def __post_init__(self) -> None:
        self.architecture = ARCHITECTURES[self.backbone.config.model_type]
        self.packed_logits: PackedLogits | None = None
        # The inputs of the model's present call. Without them, the backbone was called by something that is no head.
        self._model_inputs: Mapping[str, object] | None = None
        # A language model's batch is planned before the backbone is called, since the labels are packed too.
        self._plans_early = False
        self._early_plan: BatchPlan | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        config = self.backbone.config
        stack = self.backbone.get_submodule(self.architecture.stack)
        with ExitStack() as undo:
            if self.architecture.by_groups:
                undo.enter_context(grouping_rows(stack))
            else:
                undo.enter_context(
                    packing_layers(config, list(stack)[: config.num_hidden_layers], self.first_token_only)
                )
            if self.architecture.key_and_value:  # all of which have BERT's embeddings
                undo.enter_context(packing_dropout(self.backbone.embeddings.dropout))
            # Other hooks on the model and on the backbone see padded batches, so ours are the innermost and outermost.
            for handle in (
                self.model.register_forward_pre_hook(self._before_model, with_kwargs=True),
                self.backbone.register_forward_pre_hook(self._before_backbone, with_kwargs=True),
                self.backbone.register_forward_hook(self._after_backbone, always_call=True),
                self.model.register_forward_hook(self._after_model, prepend=True, always_call=True),
            ):
                undo.enter_context(handle)
            _skippers.append(self)
            undo.callback(_skippers.remove, self)
            undo.callback(current_plan.set, None)  # an interrupt calls no hook
            yield

    @property
    def _head_packing(self) -> PackedBatch | None:
        """The packing that the head's inputs and outputs have in this call, if any."""
        return self._early_plan.packing if self._early_plan else None

    def _before_model(self, model: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
        if model is not self.model or torch.compiler.is_compiling():  # DataParallel's replicas share our hooks
            return None
        inputs = _named_inputs(model, args, kwargs)
        self._model_inputs = inputs
        if self.packed_logits is not None:
            self.packed_logits.labels = None
            self.packed_logits.rows = None
        self._plans_early = len(args) <= 1 and _head_accepts_packed(self.head, self.backbone.config, inputs)
        self._early_plan = self._plan(inputs, inputs) if self._plans_early else None
        packing = self._head_packing
        if packing is None or kwargs.get("labels") is None:
            return None
        labels = _pack_labels(self.head, packing, kwargs["labels"])
        if self.packed_logits is not None and not kwargs.get("fused_lm_head"):  # TRL's head makes no logits
            self.packed_logits.labels = labels
            self.packed_logits.rows = packing.rows
        return args, kwargs | {"labels": labels}

    def _before_backbone(self, backbone: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
        if backbone is not self.backbone or self._model_inputs is None or torch.compiler.is_compiling():
            return None
        if self._plans_early:
            batch_plan = self._early_plan
        else:
            batch_plan = self._plan(_named_inputs(backbone, args, kwargs), self._model_inputs)
        current_plan.set(batch_plan)
        if batch_plan and batch_plan.packing and "use_cache" in _parameter_names(type(backbone).forward):
            return args, kwargs | {"use_cache": False}  # nobody asked for a cache, but the config's default makes one
        return None

    def _after_backbone(self, backbone: nn.Module, args: tuple, output: object) -> None:
        if torch.compiler.is_compiling():
            return
        current_plan.set(None)
        packing = self._head_packing
        if packing is not None and isinstance(output, dict):
            output["last_hidden_state"] = packing.pack(output["last_hidden_state"])

    def _after_model(self, model: nn.Module, args: tuple, output: object) -> None:
        packing = self._head_packing
        self._plans_early = False
        self._early_plan = None
        if self.head is not Head.DECLARED:  # a user's module may checkpoint the backbone, which then runs again
            self._model_inputs = None
        if packing is None or not isinstance(output, dict):
            return
        if self.packed_logits is None or self.packed_logits.labels is None:
            for name, value in list(output.items()):
                if isinstance(value, Tensor) and value.ndim >= 2:
                    output[name] = _unpack_output(packing, value)

    def _plan(self, inputs: Mapping[str, object], model_inputs: Mapping[str, object]) -> BatchPlan | None:
        """Plan for the backbone's `inputs`, with one read to the host. None leaves even the mask to the model."""
        config = self.backbone.config
        mask = inputs.get("attention_mask")
        if not isinstance(mask, Tensor) or mask.ndim != 2 or _is_generating(inputs) or _is_generating(model_inputs):
            return None
        tokens = inputs.get("input_ids") if inputs.get("inputs_embeds") is None else inputs.get("inputs_embeds")
        if not isinstance(tokens, Tensor) or tokens.shape[:2] != mask.shape:
            return None
        if not may_pay(mask.numel(), config.hidden_size, mask.device):
            return None
        if self.architecture.by_groups and (mask.device.type != "cpu" or mask.is_floating_point()):
            return None
        reason = self._reason_for_whole_batch(inputs, model_inputs)
        if reason:
            _warn_once(self.model, reason, mask)
            return None

        real = mask.bool()
        input_ids = tokens if tokens.ndim == 2 else None
        needed = _needed_positions(self.head, config, real, input_ids, model_inputs)
        real_on_host, needed_on_host = torch.stack([real, needed]).cpu().numpy()
        packing = None
        if not real_on_host.any(axis=1).all():
            _warn_once(self.model, "a row is all padding", torch.from_numpy(real_on_host))
        elif (needed_on_host & ~real_on_host).any():
            _warn_once(self.model, self._why_padding_is_needed(), torch.from_numpy(real_on_host))
        else:
            packing = plan(
                real_on_host,
                config.hidden_size,
                mask.device,
                self.architecture.by_groups,
                self.first_token_only,
                self.rounds_up,
            )
        return BatchPlan(has_padding=not real_on_host.all(), packing=packing)

    def _reason_for_whole_batch(self, inputs: Mapping[str, object], model_inputs: Mapping[str, object]) -> str | None:
        for name in ("output_hidden_states", "output_attentions"):
            requested = inputs.get(name)
            if requested is None:
                requested = getattr(self.backbone.config, name, False)
            if requested is not False:  # it may be a layer's index, including 0
                return f"{name} asks for states of padding too"
        for name in ("encoder_hidden_states", "adapter_names"):
            if inputs.get(name) is not None or model_inputs.get(name) is not None:
                return f"the input {name} goes by the batch's rows"
        has_labels = any(model_inputs.get(name) is not None for name in ("labels", "shift_labels"))
        declared = self.head is Head.DECLARED or getattr(self.model, "ignores_padded_states", False)
        if self.head is not Head.CLASSIFIER and torch.is_grad_enabled() and not has_labels and not declared:
            return f"the loss is computed outside the model, and may read padding. {HOW_TO_DECLARE}"
        return None

    def _why_padding_is_needed(self) -> str:
        if self.head is not Head.CLASSIFIER:
            return "a label stands on padding, or is predicted from it. Pad on the right, with labels of -100"
        if self.architecture.causal:
            return "the head reads padding. Set the config's pad_token_id to the tokenizer's"
        return "the head reads a row's first position, which is padding. Pad on the right"


def _needed_positions(
    head: Head, config: PreTrainedConfig, real: Tensor, input_ids: Tensor | None, model_inputs: Mapping[str, object]
) -> Tensor:
    """Return True where the head or the loss reads a state, or where there is a label. `real` is the boolean mask."""
    causal = ARCHITECTURES[config.model_type].causal
    needed = torch.zeros_like(real)

    if head in (Head.CLASSIFIER, Head.DECLARED) and not causal:
        needed[:, 0] = True
    elif head is Head.CLASSIFIER and (input_ids is None or config.pad_token_id is None):
        needed[:, -1] = True
    elif head is Head.CLASSIFIER:  # it goes by the config's pad token, which need not be the one that the mask hides
        columns = torch.arange(real.shape[1], device=real.device)
        needed = columns == (columns * (input_ids != config.pad_token_id)).argmax(dim=1, keepdim=True)

    if head is not Head.CLASSIFIER:
        for name in ("labels", "shift_labels"):
            labels = model_inputs.get(name)
            if isinstance(labels, Tensor) and labels.shape == real.shape:
                labelled = labels.to(real.device) != IGNORE_INDEX
                needed |= labelled
                if name == "labels" and (head is Head.CAUSAL_LM or (head is Head.DECLARED and causal)):
                    needed[:, :-1] |= labelled[:, 1:]
    return needed


def _head_accepts_packed(head: Head, config: PreTrainedConfig, model_inputs: Mapping[str, object]) -> bool:
    """Whether the model's head and loss can run on packed tokens. That pays where the outputs span a vocabulary."""
    if head not in (Head.MASKED_LM, Head.CAUSAL_LM) or getattr(config, "sparse_prediction", False):
        return False
    if model_inputs.get("return_dict") is False or not config.return_dict:
        return False
    return all(name in LANGUAGE_MODEL_INPUTS for name, value in model_inputs.items() if isinstance(value, Tensor))


def _pack_labels(head: Head, packing: PackedBatch, labels: Tensor) -> Tensor:
    """Pack a language model's labels as its tokens are packed."""
    packed = packing.pack(labels)
    if head is Head.CAUSAL_LM:  # or one row's last token would be asked for the next row's first
        packed = packed.masked_fill(packing.columns == 0, IGNORE_INDEX)
    return packed


def _unpack_output(packing: PackedBatch, packed: Tensor) -> Tensor:
    """Give an output with one entry a token its usual shape. TRL's have no entry for a row's last column."""
    if packed.shape[1] == len(packing.positions):
        return packing.unpack(packed)
    return packing.unpack(F.pad(packed, (0, 1)))[:, :-1]


@cache
def _parameter_names(forward: Callable) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


def _named_inputs(module: nn.Module, args: tuple, kwargs: dict) -> dict[str, object]:
    return dict(zip(_parameter_names(type(module).forward), args)) | kwargs


def _is_generating(inputs: Mapping[str, object]) -> bool:
    """Whether a call uses a cache, or asks for the logits of certain columns."""
    if any(inputs.get(name) is not None for name in ("cache", "past_key_values")) or inputs.get("use_cache"):
        return True
    columns = inputs.get("logits_to_keep")
    return isinstance(columns, Tensor) or bool(columns)


def _warn_before_model(reason: str, model: nn.Module, args: tuple, kwargs: dict) -> None:
    mask = kwargs.get("attention_mask")
    if isinstance(mask, Tensor) and not torch.compiler.is_compiling():
        _warn_once(model, reason, mask)


def _warn_once(model: nn.Module, reason: str, mask: Tensor) -> None:
    warned = _warned_reasons.setdefault(model, set())
    if reason in warned:
        return
    # To count an accelerator's padding, we would have to wait for it.
    padding = int((mask == 0).sum()) if mask.device.type == "cpu" else mask.numel() // 2
    if padding >= MIN_PADDING_TO_WARN:
        warned.add(reason)
        warn(f"Padding is not skipped, since {reason}. FineTuningConfig(skip_padding=False) silences this.")
