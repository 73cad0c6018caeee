"""The accelerator paths, run on torch's meta device: its tensors hold no values, so any read to the host raises."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import iwfit_hf as iw

MODELS = [
    (iw.LSTMForSequenceClassification, {"pooling": "concat"}),
    (iw.TextCNNForSequenceClassification, {}),
    (iw.AWDLSTMForSequenceClassification, {"direction": "both", "chunk_length": 3}),
    (iw.AWDLSTMForCausalLM, {}),
]
# The operations for indexing and pooling that have no MPS kernel in torch 2.6's native_functions.yaml.
NOT_ON_MPS = {"index_copy", "index_reduce", "_embedding_bag", "unique_dim", "put", "take", "segment_reduce"}
MASK = torch.tensor([[1, 1, 1, 1], [0, 0, 0, 0], [0, 0, 1, 1]])


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.names.add(operation.overloadpacket.__name__.removesuffix("_"))
        return operation(*args, **kwargs or {})


def training_step(cls, fields, mask):
    """Return the names of the operations that it takes."""
    model = cls(cls.config_class(vocab_size=9, embedding_size=4, hidden_size=4, **fields)).to("meta")
    ids = torch.ones_like(MASK, device="meta")
    with Operations() as operations:
        model(ids, mask, labels=ids if cls is iw.AWDLSTMForCausalLM else ids[:, 0]).loss.backward()
    return operations.names


@pytest.mark.parametrize(("cls", "fields"), MODELS)
def test_a_step_reads_only_the_mask_and_uses_no_operation_that_mps_lacks(cls, fields):
    names = training_step(cls, fields, MASK)
    assert "embedding_dense_backward" in names
    assert not names & NOT_ON_MPS


@pytest.mark.parametrize(("cls", "fields", "reads"), [(*model, count) for model, count in zip(MODELS, [1, 0, 2, 1])])
def test_the_mask_is_read_once_for_each_recurrent_encoder(cls, fields, reads, monkeypatch):
    copies = []

    def cpu(tensor):
        copies.append(tensor.is_meta)
        return MASK.bool() if tensor.is_meta else tensor

    monkeypatch.setattr(torch.Tensor, "cpu", cpu)
    training_step(cls, fields, MASK.to("meta"))
    assert sum(copies) == reads
