"""What a job needs under FSDP and DeepSpeed. It prepares the whole model in each process, and Trainer shards it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from accelerate.utils import parse_flag_from_env
from torch import nn
from torch.distributed.fsdp import FSDPModule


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
