"""On a GPU, each read of a tensor's values waits for the device. A steady step must have none."""

import pytest
import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from transformers import TrainerCallback

from iwfit_hf import FineTuningConfig, InstanceWeightedTrainer, LossHistoryCallback, WeightingConfig
from iwfit_hf.weighting.rules import RULES

from tests.step.test_padding import Cells
from tests.tiny import VOCAB, fit, pad, ragged

READS = {"item", "tolist", "numpy", "cpu", "nonzero", "unique", "masked_select", "bincount", "equal", "allclose"}
READS |= {"__bool__", "__int__", "__float__", "__index__", "__array__", "__format__", "__repr__"}
# The collator works on the host, so it is put in a worker. Trainer's filter of NaN losses reads each loss.
QUIET = {"data_collator": pad, "dataloader_num_workers": 1, "logging_nan_inf_filter": False, "epochs": 3}


class Counter(TorchFunctionMode, TrainerCallback):
    """Watches everything in the main process, Trainer's own code too, from the end of step 3 to that of step 8."""

    def __init__(self):
        super().__init__()
        self.calls, self.reads = 0, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, self.calls = function.__name__, self.calls + 1
        index = args[1] if name in ("__getitem__", "__setitem__") else ()
        masks = [
            one for one in (index if isinstance(index, tuple) else [index]) if getattr(one, "dtype", 0) is torch.bool
        ]
        if name in READS or masks or (name == "to" and any(one == "cpu" for one in args if isinstance(one, str))):
            self.reads.append(name)
        return function(*args, **kwargs or {})

    def on_step_end(self, args, state, control, **_):
        if state.global_step == 3:
            self.__enter__()
        if state.global_step == 8:
            self.__exit__(None, None, None)


class Bag(torch.nn.Module):
    """Hugging Face's own models read their masks."""

    def __init__(self, words, classes):
        super().__init__()
        self.embedding = torch.nn.Embedding(words, classes)
        self.weight = self.embedding.weight

    def get_input_embeddings(self):
        return self.embedding

    def forward(self, input_ids, attention_mask, labels):
        logits = (self.embedding(input_ids) * attention_mask[..., None]).sum(1)
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


class Routed(Bag):
    def forward(self, input_ids, attention_mask, labels):
        outputs, term = super().forward(input_ids, attention_mask, labels), self.weight.square().mean()
        return outputs | {"loss": outputs["loss"] + 0.1 * term, "aux_loss": term}


class Penalising(InstanceWeightedTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return super().compute_loss(model, inputs) + model.weight.square().mean()


def reads(folder, kind=Bag, accumulate=2, **options):
    data, counter = [row | {"w": 1 + n % 2} for n, row in enumerate(ragged(96))], Counter()
    options |= QUIET
    callbacks = [counter, LossHistoryCallback(keep_traces=True)]
    fit(folder, kind(VOCAB, 3), data, batch=8 // accumulate, accumulate=accumulate, callbacks=callbacks, **options)
    assert counter.calls > 500
    return counter.reads


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("rule", RULES)
def test_a_steady_step_reads_nothing(rule, accumulate, tmp_path):
    assert reads(tmp_path, accumulate=accumulate, weighting=rule, warns=rule == "variance" and "uniform") == []


def test_nor_does_any_other_setting(tmp_path):
    config = WeightingConfig("noise_robust", 0.1, None, (0.1, 3), 2, "w", "balanced", None, 1.0)
    assert (
        reads(tmp_path, weighting=config, finetuning=FineTuningConfig(average_parameters=True, adversarial=0.1)) == []
    )


@pytest.mark.parametrize("options", [{"kind": Routed}, {"cls": Penalising}])
def test_nor_does_an_unweighted_term(options, tmp_path):
    assert reads(tmp_path, warns="shares the gradients", **options) == []


def test_a_custom_rule_gets_its_tensors_on_the_host(tmp_path):
    assert "cpu" in reads(tmp_path, weighting=lambda rows: rows.losses)


def test_nor_does_a_step_in_pieces(keen, tmp_path):
    data = [row | {"input_ids": [5] * (64 if n % 4 else 3)} for n, row in enumerate(ragged(96))]
    cells, counter = Cells(model := Bag(VOCAB, 3)), Counter()
    trainer = fit(tmp_path, model, data, batch=4, accumulate=2, callbacks=[counter], **QUIET)
    assert counter.reads == []
    assert len(cells.passes) == 3 * trainer.state.global_step
