"""The same results in less time and memory on a CPU: how oneDNN is used, and a gradient that is kept."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..utils.workarounds import replaced, sparse_embedding_gradients

# Below these sizes, converting a layer's inputs for oneDNN costs what its product gains.
MIN_ONEDNN_WIDTH = 128
MIN_ONEDNN_WIDTH_IN_TRAINING = 256
MIN_ONEDNN_TOKENS = 128
MIN_KEPT_GRADIENT_SIZE = 2**20
ONEDNN_CACHE_CAPACITY = 128


def limit_onednn_caches() -> None:
    """Have oneDNN and torch keep fewer kernels than their 1,024. They read these variables at their first use.

    Each new shape gets a kernel, and packed batches seldom repeat one. On long texts, the full caches take gigabytes.
    """
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, str(ONEDNN_CACHE_CAPACITY))


@cache
def is_onednn_faster() -> bool:
    """Whether this is a CPU of AMD's. torch multiplies float32 with MKL, which takes 1.6 times as long there."""
    capabilities = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    is_amd = capabilities.get("cpu_name", "").startswith("AMD")
    return is_amd and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


@contextmanager
def using_onednn(modules: Iterable[nn.Module], min_width: int) -> Iterator[None]:
    """Within this context, the large dense layers among `modules` run through oneDNN, where that is faster."""
    with ExitStack() as stack:
        if is_onednn_faster() and torch.backends.mkldnn.enabled:
            for layer in modules:
                if type(layer) is nn.Linear and "forward" not in vars(layer) and min(layer.weight.shape) >= min_width:
                    stack.enter_context(replaced(layer, forward=partial(_linear, layer)))
        yield


def _linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    weight = layer.weight
    is_float32 = inputs.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    is_large = inputs.numel() >= MIN_ONEDNN_TOKENS * layer.in_features
    if is_float32 and is_large and inputs.is_cpu and type(weight) is nn.Parameter:  # a subclass may be quantized
        return F.linear(inputs.to_mkldnn(), weight, layer.bias).to_dense()
    return F.linear(inputs, weight, layer.bias)


class KeptEmbeddingGradients:
    """Reuses the memory of each large embedding's gradient from step to step, and adds the looked-up rows to it.

    Otherwise each backward pass takes that memory from the system anew, a page at a time.
    """

    def __init__(self, model: nn.Module) -> None:
        self.embeddings = [
            module
            for module in model.modules()
            if type(module) is nn.Embedding and not module.sparse and module.weight.numel() >= MIN_KEPT_GRADIENT_SIZE
        ]
        self.gradients: dict[Tensor, Tensor] = {}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Return a context for a forward and backward pass."""
        with ExitStack() as stack:

            def before_lookup(embedding: nn.Embedding, args: tuple) -> None:
                weight = embedding.weight
                if weight.is_cpu and weight.requires_grad and weight.grad is None and torch.is_grad_enabled():
                    if weight not in self.gradients:
                        self.gradients[weight] = torch.empty_like(weight)
                    weight.grad = self.gradients[weight].zero_()
                stack.enter_context(sparse_embedding_gradients([embedding]))

            for embedding in self.embeddings:
                stack.enter_context(embedding.register_forward_pre_hook(before_lookup))
            yield
