"""Workarounds that replace an attribute temporarily, or that depend on a library's private names.

They are kept together, each with its reason, so that there is one file to check when a library is upgraded.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import chain

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils import convert_to_fp32, extract_model_from_parallel, parse_flag_from_env
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from transformers import (
    PreTrainedModel,
    PreTrainedTokenizerBase,
    PrinterCallback,
    ProgressCallback,
    Trainer,
    TrainingArguments,
)
from transformers.integrations import deepspeed
from transformers.trainer import DEFAULT_PROGRESS_CALLBACK
from transformers.trainer_pt_utils import BatchRebalanceSampler
from transformers.trainer_utils import has_length, unwrap_peft_model


@contextmanager
def replaced(owner: object, **values: object) -> Iterator[None]:
    """Set attributes of `owner` temporarily. Use it where a library has no argument for them."""
    originals = {name: getattr(owner, name) for name in values}
    methods = {name for name in values if name not in vars(owner) and callable(getattr(type(owner), name, None))}
    for name, value in values.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name, original in originals.items():
            if name in methods:  # restoring a bound method would leave it behind as an attribute of the instance
                delattr(owner, name)
            else:
                setattr(owner, name, original)


class ExtraCallbacks(list):
    """As `args.extra_callbacks`, these go to each trainer that is built with those arguments.

    That leaves the argument `callbacks` to the user. They are pickled as an empty list, since Trainer saves `args`.
    """

    def __reduce__(self) -> tuple:
        return list, ()


def has_own_console(args: TrainingArguments) -> bool:
    """Whether one of the `ExtraCallbacks` shows the progress of training, in place of Trainer's own callback."""
    return any(isinstance(callback, ProgressCallback) for callback in getattr(args, "extra_callbacks", ()))


def add_extra_callbacks(trainer: Trainer) -> None:
    """Add those of the `ExtraCallbacks` that the trainer does not have yet."""
    callbacks = trainer.callback_handler.callbacks
    if has_own_console(trainer.args):
        stock_consoles = (ProgressCallback, PrinterCallback, DEFAULT_PROGRESS_CALLBACK)  # the last is a notebook's
        callbacks[:] = [callback for callback in callbacks if type(callback) not in stock_consoles]
    for callback in getattr(trainer.args, "extra_callbacks", ()):
        if not any(callback is present for present in callbacks):
            trainer.add_callback(callback)


def model_of(trainer: Trainer) -> PreTrainedModel:
    """Return the trainer's model without the wrappers of DDP, DeepSpeed, the compiler and PEFT."""
    return unwrap_peft_model(trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False))


def label_name_of(trainer: Trainer) -> str:
    """Return the name of the input that the loss is taken against."""
    return trainer.label_names[0] if len(trainer.label_names) == 1 else "labels"


def tokenizer_of(trainer: Trainer) -> PreTrainedTokenizerBase | None:
    """Return the tokenizer that Trainer saves: its `processing_class`, or else the collator's."""
    if trainer.processing_class is not None:
        return trainer.processing_class
    return getattr(trainer.data_collator, "tokenizer", None)


@contextmanager
def precision_kept(model: nn.Module) -> Iterator[None]:
    """On exit, undo the cast of `bf16_full_eval` or `fp16_full_eval`, which Trainer would leave in place.

    The original values are kept on the CPU until then.
    """

    def named_tensors() -> Iterator[tuple[str, Tensor]]:
        return chain(model.named_parameters(), model.named_buffers(remove_duplicate=False))

    originals = {name: tensor.detach().cpu() for name, tensor in named_tensors()}
    device = next(model.parameters()).device
    try:
        yield
    finally:
        if next(model.parameters()).device != device:  # Trainer had kept it off a device where it may not fit in full
            model.to(device)
        for name, tensor in named_tensors():
            if name in originals and tensor.dtype != originals[name].dtype:
                tensor.data = originals[name].to(tensor.device)


@contextmanager
def running_statistics_kept(model: nn.Module) -> Iterator[None]:
    """Within this context, a forward pass in training mode does not update batch norm's running statistics."""
    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):  # noqa: SLF001
                stack.enter_context(replaced(module, track_running_stats=False))
        yield


@contextmanager
def sparse_embedding_gradients(embeddings: Sequence[nn.Module]) -> Iterator[None]:
    """Add only the looked-up rows to an embedding's existing gradient, which stays dense.

    On a CPU, building a second dense gradient takes longer than a small model's pass. A user's hook expects one.
    """
    with ExitStack() as stack:
        for module in embeddings:
            if type(module) is not nn.Embedding or module.scale_grad_by_freq:
                continue
            weight = module.weight
            if weight.is_cpu and weight.is_leaf and weight.grad is not None and not weight._backward_hooks:  # noqa: SLF001
                stack.enter_context(replaced(module, sparse=True))
        yield


@torch.no_grad()
def scale_gradients(parameters: Iterable[Tensor], factor: Tensor) -> None:
    """Multiply the gradients in place. A public `mul_` would launch one kernel for each parameter."""
    groups = defaultdict(list)
    for parameter in parameters:
        if parameter.grad is not None:
            groups[parameter.grad.device, parameter.grad.dtype].append(parameter.grad)
    for (device, dtype), gradients in groups.items():
        torch._foreach_mul_(gradients, factor.to(device, torch.promote_types(dtype, torch.float32)))


def extended_dict(to_dict: Callable[[], dict], extra: dict) -> dict:
    """Return `to_dict()` with further entries. Unlike a closure, a partial of this function can be pickled."""
    return to_dict() | extra


@contextmanager
def autocast_in_replicas(model: nn.Module, accelerator: Accelerator) -> Iterator[None]:
    """Run DataParallel's replicas in mixed precision, as Accelerate runs a model that it has prepared.

    Trainer does not prepare such a model. An autocast around it would not do, since its threads fall back to fp16.
    """
    thread = threading.local()

    def enter(*_: object) -> None:
        thread.stack = ExitStack()
        thread.stack.enter_context(accelerator.autocast())

    def leave(module: nn.Module, args: tuple, outputs: object) -> object:
        thread.stack.close()
        return convert_to_fp32(outputs)

    with model.register_forward_pre_hook(enter), model.register_forward_hook(leave, always_call=True):
        yield


def padding_position(model: nn.Module) -> int | None:
    """Return the position that a model such as RoBERTa gives to padding. The tokens' positions start after it."""
    modules = [module for name, module in model.named_modules() if name.endswith(".position_embeddings")]
    return getattr(modules[0], "padding_idx", None) if modules else None


def restore_pad_token_id(model: nn.Module) -> None:
    """Undo Trainer's copying of the tokenizer's pad id to the config, if it would move the saved model's positions."""
    position = padding_position(model)
    if position is not None and isinstance(model, PreTrainedModel):
        model.config.pad_token_id = position


def has_hooks(module: nn.Module) -> bool:
    """Whether a hook sees the module's inputs, outputs or their gradients."""
    return any(vars(module)[f"_{kind}_hooks"] for kind in ("forward", "forward_pre", "backward", "backward_pre"))


def write_count(tensor: Tensor) -> int:
    """Return how often a tensor has been changed in place."""
    return tensor._version  # noqa: SLF001


def has_reentrant_checkpointing(modules: Iterable[nn.Module]) -> bool:
    """Whether gradient checkpointing uses `use_reentrant=True`. Transformers keeps that only in a private partial."""
    for module in modules:
        if vars(module).get("gradient_checkpointing"):
            function = vars(module).get("_gradient_checkpointing_func")
            return getattr(function, "keywords", {}).get("use_reentrant", True)
    return False


def allow_ddp_after_evaluation(trainer: Trainer) -> None:
    """Unprepare a model that Accelerate prepared for evaluation only, since it would never add DDP to it."""
    modules = list(trainer.model_wrapped.modules())
    is_prepared = any(getattr(module, "_is_accelerate_prepared", False) for module in modules)
    if is_prepared and not any(isinstance(module, DistributedDataParallel) for module in modules):
        unprepare(trainer.model)
        trainer.model_wrapped = trainer.model


def unprepare(model: nn.Module) -> None:
    """Undo `Accelerator.prepare`, which acts only once. A later training would lack DDP and mixed precision."""
    extract_model_from_parallel(model, keep_fp32_wrapper=False)
    model._is_accelerate_prepared = False  # type: ignore[assignment]  # noqa: SLF001


def is_sharded(flags: Mapping[str, object]) -> bool:
    """Whether these flags, or the config of `accelerate launch`, ask for FSDP or DeepSpeed."""
    return any(
        flags.get(name) or parse_flag_from_env(f"ACCELERATE_USE_{name.upper()}") for name in ("fsdp", "deepspeed")
    )


@contextmanager
def gathered_parameters(model: nn.Module, layer: nn.Module) -> Iterator[None]:
    """Let every process change a layer's parameters in place, even if the model has been sharded."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()  # or the changes would go to a copy that the last forward pass has left
    if hasattr(layer.weight, "ds_id"):
        import deepspeed

        with deepspeed.zero.GatheredParameters(list(layer.parameters()), modifier_rank=0):
            yield
    else:
        yield


def zero3_init_disabled() -> AbstractContextManager:
    """Within this context, ZeRO-3 does not shard models as they are built, so that a job can still resize the head."""
    return replaced(deepspeed, _hf_deepspeed_config_weak_ref=None)


def forget_deepspeed_plugin() -> None:
    """Reset Accelerate's state, since it refuses a second trainer's DeepSpeed plugin while it has the first one's."""
    AcceleratorState._reset_state()  # noqa: SLF001 (as Trainer does between the trials of a search)


class MarkingRebalanceSampler(BatchRebalanceSampler):
    """The sampler of `batch_rebalance`, with the fillers of a short last step marked: a repeat of row n is ~n."""

    def __init__(self, sampler: BatchRebalanceSampler) -> None:
        self.__dict__.update(vars(sampler))

    def __iter__(self) -> Iterator[list[int]]:
        self.rows_left = len(self.lengths)
        return super().__iter__()

    def _assign(self, indices: list[int], lengths: list[int]) -> list:
        num_real = self.rows_left
        self.rows_left -= len(indices)
        fillers = [~index for index in indices[num_real:]]
        return super()._assign([*indices[:num_real], *fillers], lengths)


def steps_per_epoch(args: TrainingArguments, loader: DataLoader) -> int | None:
    """Return the number of optimizer steps in an epoch, or None for a stream of unknown length."""
    return math.ceil(len(loader) / args.gradient_accumulation_steps) if has_length(loader) else None
