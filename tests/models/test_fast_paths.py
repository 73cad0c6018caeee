"""The fast paths against plain `nn.LSTM` and `Conv1d`, run on one unpadded row at a time."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.nn import functional as F

import iwfit_hf as iw
from iwfit_hf.models import recurrence, textcnn

SIZES = {"vocab_size": 12, "embedding_size": 6, "classifier_size": 7, "num_labels": 3}
texts = st.lists(st.lists(st.integers(1, 11), max_size=9), min_size=1, max_size=5)


def build(kind):
    torch.manual_seed(0)
    if kind == "cnn":
        model = iw.TextCNNForSequenceClassification(iw.TextCNNConfig(num_filters=4, **SIZES))
    elif kind.startswith("awd"):
        config = iw.AWDLSTMConfig(hidden_size=5, direction=kind.removeprefix("awd_"), **SIZES)
        model = iw.AWDLSTMForSequenceClassification(config)
    else:
        model = iw.LSTMForSequenceClassification(iw.LSTMConfig(hidden_size=5, pooling=kind, **SIZES))
    for parameter in model.parameters():
        parameter.data.normal_(std=0.5)
    return model.double().eval()


def pad(rows, side):
    width = max(map(len, rows))
    padded = [[0] * (width - len(row)) + row if side == "left" else row + [0] * (width - len(row)) for row in rows]
    ids = torch.tensor(padded, dtype=torch.long)
    return ids.masked_fill(ids == 0, 5), (ids != 0).long()  # the mask decides, whatever ids lie under it


def plain_features(model, row):
    base = model.model
    if getattr(model.config, "direction", None) == "backward":
        row = row[::-1]
    hidden = base.embedding(torch.tensor(row, dtype=torch.long))
    if hasattr(base, "convs"):
        padded = [F.pad(hidden.t(), (0, conv.kernel_size[0] - bool(row))) for conv in base.convs]
        return torch.cat([conv(x).max(1).values for conv, x in zip(base.convs, padded)]).relu()
    for layer in getattr(base, "layers", None) or [base.lstm]:
        hidden = layer(hidden)[0] if row else hidden.new_zeros(1, layer.hidden_size)
    pooled = {"last": hidden[-1], "max": hidden.max(0).values, "mean": hidden.mean(0)}
    return pooled.get(getattr(model.config, "pooling", "concat"), torch.cat(list(pooled.values())))


def assert_equals_plain(model, rows, side):
    results = []
    plain = model.classifier(torch.stack([plain_features(model, row) for row in rows]))
    for logits in (model(*pad(rows, side)).logits, plain):
        grads = torch.autograd.grad(logits.sin().sum(), list(model.parameters()), materialize_grads=True)
        results.append((logits, grads))
    torch.testing.assert_close(*results, atol=1e-10, rtol=1e-10)


@pytest.mark.parametrize("kind", ["cnn", "mean", "last", "max", "concat", "awd_forward", "awd_backward"])
@given(rows=texts, side=st.sampled_from(["left", "right"]))
@example(rows=[[]], side="right")
@example(rows=[[3]], side="right")
@example(rows=[[], [2, 2, 2, 2, 2, 2, 2], [4, 1]], side="left")
def test_outputs_and_gradients_equal_the_plain_form(kind, rows, side):
    assert_equals_plain(build(kind), rows, side)


@pytest.mark.parametrize("kind", ["cnn", "concat", "awd_forward"])
@given(rows=texts, side=st.sampled_from(["left", "right"]))
@example(rows=[[]], side="right")
def test_the_accelerator_paths_equal_it_too(kind, rows, side):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recurrence, "_run_cpu_loop", recurrence._run_packed_sequence)
        patch.setattr(textcnn, "can_bypass", lambda *_: False)
        assert_equals_plain(build(kind), rows, side)


@pytest.mark.parametrize("kind", ["cnn", "concat", "awd_backward"])
@given(rows=texts, side=st.sampled_from(["left", "right"]))
@example(rows=[[]], side="right")
def test_the_paths_for_a_hooked_embedding_equal_it_too(kind, rows, side):
    model = build(kind)
    model.model.embedding.register_forward_hook(lambda _, args, vectors: vectors.sin())
    assert_equals_plain(model, rows, side)


def test_a_kept_graph_gives_the_same_gradients_again():
    model = build("mean")
    loss = model(*pad([[1, 2, 3, 4], [7]], "right")).logits.sin().sum()
    first, second = (torch.autograd.grad(loss, list(model.parameters()), retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)


@pytest.mark.parametrize("cls", ["LSTM", "TextCNN"])
def test_the_papers_sizes_in_float32(cls):
    model = getattr(iw, f"{cls}ForSequenceClassification")(getattr(iw, f"{cls}Config")()).eval()
    rows = [torch.randint(1, 30_000, (length,)).tolist() for length in (200, 31, 2)]
    features = model.model(*pad(rows, "right")).pooler_output
    torch.testing.assert_close(features, torch.stack([plain_features(model, row) for row in rows]))


@pytest.mark.parametrize("kind", ["cnn", "mean", "awd_both"])
def test_autocast_extra_inputs_and_a_missing_mask(kind):
    model = build(kind).float()
    ids, mask = pad([[1, 2, 3, 4], [7]], "right")
    expected = model(ids, mask).logits
    torch.testing.assert_close(model(ids * mask, token_type_ids=mask).logits, expected)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        output = model(ids, mask, labels=torch.tensor([0, 2]))
    output.loss.backward()
    torch.testing.assert_close(output.logits.float(), expected, atol=0.1, rtol=0.05)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["cnn", "concat", "awd_both"])
def test_cuda_equals_cpu_and_saves(kind, tmp_path):
    model = build(kind).float()
    ids, mask = pad([[1, 2, 3, 4], [], [7]], "left")
    expected = model(ids, mask).logits
    torch.testing.assert_close(model.cuda()(ids.cuda(), mask.cuda()).logits.cpu(), expected, atol=1e-2, rtol=1e-2)
    model.save_pretrained(tmp_path)  # cuDNN keeps a layer's weights in one buffer
    torch.testing.assert_close(type(model).from_pretrained(tmp_path)(ids, mask).logits, expected)
