"""A second pass, on embeddings that were moved in the direction that raises the loss (Miyato et al. 2017)."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.trainer_utils import unwrap_peft_model

from ..history.table import Past
from ..tasks.base import Answers, RowScores
from ..tensors import widest_float
from .technique import Technique

_REMEDY = "so its rows cannot be perturbed. Set adversarial=0."


def _embeddings(model: nn.Module) -> list[nn.Module]:
    """The input embedding, and the modules that share its vectors, as an encoder's and a decoder's own ones do."""
    try:
        main = unwrap_peft_model(model).get_input_embeddings()
    except (AttributeError, NotImplementedError):
        main = None
    if not isinstance(main, nn.Module):
        raise ValueError(f"{type(model).__name__} has no get_input_embeddings(), {_REMEDY}")
    shared = getattr(main, "weight", None)
    return list({main, *(one for one in model.modules() if isinstance(one, nn.Embedding) and one.weight is shared)})


def _is_time_major(looked_up: Any, given: Any) -> bool:
    """Whether the model has transposed its batch, as XLNet does."""
    if not isinstance(looked_up, Tensor) or not isinstance(given, Tensor):
        return False
    lines = given.to(looked_up).flatten(0, -2)
    return torch.equal(looked_up, lines.T) and not torch.equal(looked_up, lines)


class Adversary(Technique):
    """Moves each row's embeddings by `radius` times their norm, and by less where `easing` and its loss are high.

    The first pass adds zeros to them, whose gradient is the direction. That works where the embedding is frozen too.
    A row's weight and fp16's loss scale only change the gradient's length, so the move depends on the row alone.
    """

    extra_passes = 1

    def __init__(self, model: nn.Module, radius: float, easing: float) -> None:
        self.embeddings, self.radius, self.easing = _embeddings(model), radius, easing
        self.time_major: bool | None = None

    @contextmanager
    def around_pass(self, number: int, inputs: Mapping[str, Any]) -> Iterator[None]:
        met: list[Tensor] = []

        def add_shift(_: nn.Module, args: tuple, vectors: Any) -> Tensor | None:
            if met or not torch.is_grad_enabled() or not isinstance(vectors, Tensor):
                return None
            met.append(vectors.detach().clone() if number == 0 else vectors)  # the model may change them in place
            if self.time_major is None:
                self.time_major = _is_time_major(args and args[0], inputs.get("input_ids"))
            if number == 0:
                self.shift = torch.zeros_like(vectors, requires_grad=True)
            return vectors + self.shift

        with ExitStack() as hooks:
            for embedding in self.embeddings:
                hooks.enter_context(embedding.register_forward_hook(add_shift))
                vars(embedding)["perturbed"] = True  # a word model then looks up each position, not each distinct word
                hooks.callback(delattr, embedding, "perturbed")
            yield
        if not met or (number == 0 and self.shift.grad is None):
            raise ValueError(f"The model's loss does not depend on what its input embedding returns, {_REMEDY}")
        if number == 0:
            turn = (lambda one: one.transpose(0, 1)) if self.time_major else (lambda one: one)
            self.shift = turn(self._move(turn(met[0]), turn(self.shift.grad), inputs.get("attention_mask")))

    def row_term(self, answers: Answers, scores: RowScores, past: Past) -> None:
        """Adds nothing, and notes how the pass's tokens belong to rows."""
        self.rows, self.owners = answers.rows, answers.owners
        self.radii = self.radius * (-self.easing * scores.unsmoothed.detach().nan_to_num()).exp()

    def _move(self, vectors: Tensor, gradient: Tensor, mask: Any) -> Tensor:
        places = vectors.shape[:-1]
        if vectors.ndim < 3 or (
            len(vectors) % self.rows if self.owners is None else places.numel() != len(self.owners)
        ):
            raise ValueError(f"The model embeds {self.rows} rows in the shape {tuple(vectors.shape)}, {_REMEDY}")
        wide = widest_float(vectors.device)  # a well-fitted row's gradient is too small to square in fp32
        gradient = gradient.nan_to_num(0, 0, 0).to(wide)
        slopes = gradient.square().sum(-1)
        if not isinstance(mask, Tensor):
            real = torch.ones_like(slopes, dtype=torch.bool)
        elif mask.numel() == places.numel():
            real = mask.to(vectors.device).reshape(places) != 0
        else:  # the model has added padding of its own, or the mask is one between positions
            real = slopes > 0
        owners = torch.arange(self.rows, device=real.device).repeat_interleave(places.numel() // self.rows)
        owners = (owners if self.owners is None else self.owners.to(real.device)).view(places)
        size, slope = (
            one.new_zeros(self.rows).index_add(0, owners.flatten(), (one * real).flatten())
            for one in (vectors.to(wide).square().sum(-1), slopes)
        )
        factors = (self.radii.to(size) * (size / slope).sqrt()).where(slope > 0, 0)
        return (gradient * factors[owners].where(real, 0)[..., None]).to(vectors.dtype)
