"""Tries, on a copy of the model and a few real rows, whether a row's result depends on its padding or its company."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from accelerate.utils import extract_model_from_parallel, send_to_device
from torch import Tensor, nn
from transformers import TrainingArguments

from ...rows.extents import Layout
from ...tensors import same_random_state
from ..alarms import Alarms
from ..extras import Forward, ends_in_sum
from ..scoring import Scorer, beyond_rounding, loss_and_logits
from .cutting import Inexact, Window, within

MOST_WIDENED = 500_000_000  # parameters that are worth a float32 copy, in which a slight dependence shows


def _twins(model: nn.Module) -> dict[int, Tensor]:
    """For each parameter's id, one with the same values and a gradient of its own. In float32 they share memory."""
    own = list(model.parameters())
    widen = sum(map(Tensor.numel, own)) <= MOST_WIDENED and all(type(one) is nn.Parameter for one in own)

    def twin(one: Tensor) -> Tensor:
        if widen and one.is_floating_point():
            return nn.Parameter(one.data.to(torch.promote_types(one.dtype, torch.float32)), one.requires_grad)
        return nn.Parameter(one.data) if one.requires_grad else one

    return {id(one): twin(one) for one in own}


def _stand_in(model: nn.Module, twins: dict[int, Tensor], training: bool) -> nn.Module:
    """A copy without dropout or autocast. Whatever its passes change, such as batch norm's means, stays in it."""
    other = copy.deepcopy(model, dict(twins))
    for module in other.modules():
        for owner in filter(None, [vars(module), getattr(vars(module).get("config"), "__dict__", None)]):
            rates = [name for name in owner if "drop" in name or (name == "p" and "Drop" in type(module).__name__)]
            owner.update({name: 0.0 for name in rates if isinstance(owner[name], float)})
    return extract_model_from_parallel(other, keep_fp32_wrapper=False).train(training)


def _chosen_rows(window: Window, thorough: bool) -> np.ndarray:
    """The shortest, and the longest that has padding. Pooling models need lengths of each remainder by 4 too."""
    lengths = window.axes[0].lengths
    order = lengths.argsort(kind="stable")
    chosen = {0, 1, int((lengths < window.axes[0].widths.max()).sum()) - 1}
    chosen.update(np.unique(lengths[order] % 4, return_index=True)[1] if thorough else ())
    return order[sorted(chosen & set(range(len(order))))]


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(part)


def _norm(values: Tensor | None) -> float:
    return 0.0 if values is None else values.detach().to_dense().float().norm().item()


class Probe:
    def __init__(self, model: nn.Module, layout: Layout, args: TrainingArguments, training: bool) -> None:
        self.model, self.training, self.args = model, training, args
        self.scorer = Scorer(model, layout, smoothing=0.0, rounding=0.0, alarms=Alarms())
        self.ignored: Sequence[str] | None = None  # the outputs that an evaluation drops, if not the config's
        self.per_token = layout.encoder_decoder  # whether the outputs' shapes follow the width

    def check(self, window: Window, thorough: bool) -> None:
        """Raises `Inexact` unless some rows give the same alone and unpadded as together and padded."""
        rows = _chosen_rows(window, thorough)
        own = [[int(axis.lengths[row]) for axis in window.axes] for row in rows]
        gradients = {one: one.grad for one in self.model.parameters()}
        try:
            self.model.zero_grad()
            with same_random_state(self.args.device), torch.set_grad_enabled(thorough and self.training):
                if self._agree(window, rows, own):
                    return
                mixes = not self._agree(window, rows, [window.widest] * len(rows))
        except Inexact:
            raise
        except Exception as error:  # whatever a model may raise, it can still run whole batches
            raise Inexact(f"a trial on a few rows failed with {type(error).__name__}: {str(error)[:200]}") from error
        finally:  # a `forward` that was patched with a closure leads from the copy back to the model
            for parameter, gradient in gradients.items():
                parameter.grad = gradient
        if mixes:
            raise Inexact("a row's result depends on the other rows, as under batch norm, or on noise besides dropout")
        side = ", which is on the left. Padding on the right may help" if window.axes[0].left else ""
        raise Inexact(f"a row's result depends on its padding{side}")

    def _agree(self, window: Window, rows: np.ndarray, widths: list[list[int]]) -> bool:
        """Gradients show what a layer that starts at 0 still hides from the outputs. The two sides' must cancel."""
        twins = _twins(self.model)
        parameters = list(twins.values())
        kinds = {one.dtype for one in parameters if one.is_floating_point()}
        rounding = max(1e-3 if self.args.tf32 else 0, *(torch.finfo(kind).eps for kind in kinds))

        model, alone = _stand_in(self.model, twins, self.training), {}
        for row, own in zip(rows, widths):
            outputs = self._outputs(model, window.take(row[None], own), 1)
            alone[row] = [(one.detach(), torch.randn_like(one.float())) for one in outputs]
            if outputs[0].requires_grad:
                (outputs[0] * alone[row][0][1]).sum().backward()
        sizes = np.array([_norm(one.grad) for one in parameters])

        model, differences = _stand_in(self.model, twins, self.training), []
        most = max(2, int(window.sizes.max()) // 2)  # which keeps this within a real batch's memory
        for group in np.array_split(rows, -(-len(rows) // most)):
            outputs, total = self._outputs(model, window.take(group, window.widest), len(group)), torch.zeros(())
            for place, row in enumerate(group):
                for whole, (piece, direction) in zip(outputs, alone[row], strict=True):
                    self.per_token |= whole.shape[1:] != piece.shape[1:]
                    same = within(whole, piece, window.axes[0].left)[place]
                    differences.append((_norm(same.float() - piece[0].float()), _norm(piece)))
                    total = total - (same * direction).sum()
            if total.requires_grad:
                total.backward()

        errors, norms = np.array(differences).reshape(len(rows), -1, 2).T  # one row's norm may be near 0 by chance
        if not (errors.max(1) <= max(5e-5, 6 * rounding) * norms.max(1)).all():
            return False
        errors = np.array([_norm(one.grad) for one in parameters])
        return bool((errors <= max(1e-3, 20 * rounding) * sizes + max(2e-6, rounding) * sizes.max()).all())

    def _outputs(self, model: nn.Module, inputs: dict[str, Any], rows: int) -> list[Tensor]:
        outputs = model(**(inputs := send_to_device(inputs, self.args.device)))
        labelled = any(inputs.get(name) is not None for name in self.scorer.layout.label_names)
        if labelled:
            loss, answers = loss_and_logits(outputs)[0], self.scorer.answers(inputs, outputs, rows)
            pooled = self.scorer.score(answers, loss).pooled()
            added = loss is not None and (ends_in_sum(loss) or beyond_rounding(loss - pooled, loss, 0.0))
            if added or Forward(inputs, outputs).declared is not None:
                raise Inexact("the model's loss has a term of its own, which may depend on the whole batch")
            if self.training:
                return [answers.logits]
        if isinstance(outputs, Mapping):
            usual = getattr(self.scorer.config, "keys_to_ignore_at_inference", [])
            ignored = {"loss", *(usual if self.ignored is None else self.ignored)}
            found = list(_tensors([value for name, value in outputs.items() if name not in ignored]))
        else:
            found = list(_tensors(outputs[1:] if labelled else outputs))
        if any(one.shape[:1] != (rows,) for one in found):
            raise Inexact("one of the model's outputs cannot be split by row")
        return found
