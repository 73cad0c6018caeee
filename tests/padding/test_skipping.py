"""What a caller can rely on while padding is skipped, and after."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint
from trl.trainer.utils import add_fused_lm_head

from iwfit_hf.padding import packed_logits, planning, skipping_padding

from tests.launching import launch
from tests.padding.support import VOCAB, Work, build, make_batch, planning_for_an_accelerator, share_of_work


class TwoTexts(nn.Module):
    """Reads two texts with one backbone, takes a feature that is as wide as they are, and weights its classes."""

    ignores_padded_states = True

    def __init__(self, checkpointed):
        super().__init__()
        self.bert = build("bert", "backbone")
        self.out = nn.Linear(32, 3)
        self.checkpointed = checkpointed

    def mean(self, input_ids, mask):
        return (self.bert(input_ids, mask)[0] * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    def forward(self, input_ids, attention_mask, second_ids, second_mask, counts, labels):
        texts = [(input_ids, attention_mask), (second_ids, second_mask)]
        means = [checkpoint(self.mean, *t, use_reentrant=False) if self.checkpointed else self.mean(*t) for t in texts]
        logits = self.out(torch.cat(means, dim=1) + counts[:, -1:])
        return {"loss": F.cross_entropy(logits, labels, weight=torch.tensor([1.0, 10, 3])), "logits": logits}


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_users_module_that_ignores_padded_states(checkpointed):
    second = make_batch("rows", lengths=[3, 40, 2, 30, 4, 6, 5, 48])
    batch = make_batch("rows") | {"second_ids": second["input_ids"], "second_mask": second["attention_mask"]}
    assert share_of_work(TwoTexts(checkpointed), batch | {"counts": torch.rand(8, 48)}) < 0.5


def test_a_custom_loss_stops_neither_a_classifier_nor_a_model_that_declares_itself():
    assert share_of_work(build("bert", "rows"), make_batch("rows"), custom_loss=True, fixed_passes=True) < 0.5
    tagger = build("bert", "tokens")
    tagger.ignores_padded_states = True
    assert share_of_work(tagger, make_batch("tokens"), custom_loss=True) < 0.5


@pytest.mark.parametrize("accelerator", [False, True])
@pytest.mark.parametrize(("model_type", "task"), [("modernbert", "masked"), ("gemma2", "causal"), ("mpnet", "tokens")])
@given(masks=st.lists(st.lists(st.booleans(), min_size=1, max_size=14), min_size=1, max_size=5), data=st.data())
def test_any_mask(model_type, task, accelerator, masks, data):
    """With padding on both sides, and gaps."""
    torch.manual_seed(0)
    real = torch.zeros(len(masks), 24, dtype=torch.bool)
    for row, mask in zip(real, masks):
        start = data.draw(st.integers(0, 22 - len(mask)))
        row[start : start + len(mask) + 2] = torch.tensor([True, True, *mask])
    input_ids = torch.randint(2, VOCAB, real.shape)
    labels = (input_ids % 3).where(real & real.roll(1, dims=1), -100)
    labels[:, 0] = -100
    batch = {"input_ids": input_ids, "attention_mask": real.long(), "labels": labels}
    with planning_for_an_accelerator(accelerator):
        share_of_work(build(model_type, task), batch)


def test_each_rows_own_positions_and_ready_embeddings():
    model = build("llama", "causal")
    batch = make_batch("causal", side="left")
    batch["position_ids"] = batch["attention_mask"].cumsum(1) * torch.arange(1, 9)[:, None] // 2
    batch["inputs_embeds"] = model.get_input_embeddings()(batch.pop("input_ids")).detach()
    assert share_of_work(model, batch) < 0.5


def test_shift_labels_and_tuples():
    model = build("gpt2", "causal")
    batch = make_batch("causal")
    shifted = F.pad(batch["labels"][:, 1:], (0, 1), value=-100)
    assert share_of_work(model, batch | {"shift_labels": shifted}) < 0.6
    expected = model(**batch, return_dict=False)
    with skipping_padding(model):
        loss, logits = model(**batch, return_dict=False)
    torch.testing.assert_close(loss, expected[0])
    assert logits.shape == expected[1].shape


def test_hooks_outside_the_layers_see_the_rows_in_order():
    model = build("bert", "rows")
    batch = make_batch("rows")
    seen = []
    for module in (model.bert.embeddings, model.bert.encoder, model.bert.pooler):
        module.register_forward_hook(lambda _, args, out: seen.append(out if torch.is_tensor(out) else out[0]))
    model(**batch)
    with skipping_padding(model):
        model(**batch)
    real = batch["attention_mask"].bool()
    torch.testing.assert_close([seen[3], seen[4][real], seen[5]], [seen[0], seen[1][real], seen[2]])


@pytest.mark.parametrize(("model_type", "task"), [("gemma2", "causal"), ("bert", "masked")])
def test_packed_logits_give_each_rows_loss(model_type, task):
    def token_losses(logits, labels):
        if task == "causal":
            labels = F.pad(labels[:, 1:], (0, 1), value=-100)
        return F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")

    model = build(model_type, task)
    batch = make_batch(task)
    expected = model(**batch)
    with skipping_padding(model):
        with packed_logits() as packed:
            outputs = model(**batch)
        assert model(**batch).logits.shape == expected.logits.shape
    assert outputs.logits.shape[:2] == packed.labels.shape
    assert len(packed.rows) < batch["labels"].numel() / 2
    row_losses = torch.zeros(8).index_add(0, packed.rows, token_losses(outputs.logits, packed.labels)[0])
    torch.testing.assert_close(row_losses, token_losses(expected.logits, batch["labels"]).sum(1))
    torch.testing.assert_close(outputs.loss, expected.loss)


def test_packed_logits_describe_nothing_where_the_batch_is_whole():
    model = build("llama", "causal")
    with skipping_padding(model), packed_logits() as packed:
        model(**make_batch("causal"))
        logits = model(**make_batch("causal", lengths=[48, 48])).logits
    assert packed.labels is None
    assert logits.shape == (2, 48, VOCAB)


def test_trls_fused_head_runs_on_real_tokens():
    model = build("llama", "causal")
    add_fused_lm_head(model, outputs=("log_probs", "entropy", "is_top1"))
    batch = make_batch("causal", lengths=[48, 5, 9, 3, 21, 9]) | {"fused_lm_head": True}
    with Work() as whole:
        expected = model(**batch)
    with skipping_padding(model), packed_logits() as packed, Work() as work:
        outputs = model(**batch)
    assert packed.labels is None
    torch.testing.assert_close(dict(outputs), dict(expected))
    assert work.multiply_adds < 0.4 * whole.multiply_adds


@pytest.mark.parametrize("model_type", ["bert", "mpnet"])
def test_the_model_is_left_as_it_was_even_after_an_interrupt(model_type):
    def state():
        modules = list(model.modules())
        hooks = [(len(module._forward_hooks), len(module._forward_pre_hooks)) for module in modules]
        return hooks, [set(vars(module)) for module in modules], model.config._attn_implementation

    def interrupt(*_):
        raise KeyboardInterrupt

    model = build(model_type, "rows")
    batch = make_batch("rows")
    expected = model(**batch).logits
    before = state()
    interrupting = model.base_model.encoder.layer[1].register_forward_pre_hook(interrupt)
    with interrupting, pytest.raises(KeyboardInterrupt), skipping_padding(model):
        model(**batch)
    assert state() == before
    assert torch.equal(model(**batch).logits, expected)


def test_entering_again_changes_nothing():
    model = build("llama", "causal")
    batch = make_batch("causal")
    expected = model(**batch).loss
    with skipping_padding(model):
        with skipping_padding(model):
            torch.testing.assert_close(model(**batch).loss, expected)
        with Work() as work:
            model(**batch)
    with Work() as whole:
        model(**batch)
    assert work.multiply_adds < 0.5 * whole.multiply_adds


def test_a_model_that_is_saved_meanwhile_has_no_trace_of_it(tmp_path):
    model = build("bert", "rows")
    model.save_pretrained(tmp_path / "before")
    with skipping_padding(model):
        model.save_pretrained(tmp_path / "meanwhile")
    assert (tmp_path / "meanwhile/config.json").read_text() == (tmp_path / "before/config.json").read_text()


def test_other_callers_get_whole_batches():
    """A model that shares the config, as a teacher may, and a direct call of the backbone."""
    model = build("bert", "rows")
    teacher = type(model)(model.config)
    batch = make_batch("rows")
    del batch["labels"]
    expected = [teacher(**batch).logits, model.bert(**batch).last_hidden_state]
    with skipping_padding(model):
        model(**batch)
        actual = [teacher(**batch).logits, model.bert(**batch).last_hidden_state]
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_autocast():
    model = build("llama", "causal")
    batch = make_batch("causal")
    with torch.autocast("cpu", dtype=torch.bfloat16):
        expected = model(**batch).loss
        with skipping_padding(model):
            torch.testing.assert_close(model(**batch).loss, expected, atol=0.01, rtol=0)


def peak_bytes(call):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        call()
    events = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
    return np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).max()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("length", [20, 40, 47], ids=["half_padding", "just_enough_to_skip", "little_padding"])
@pytest.mark.parametrize(("model_type", "task"), [("bert", "rows"), ("llama", "causal"), ("deberta-v2", "rows")])
def test_peak_memory_is_not_above_stocks(model_type, task, length, training):
    model = build(model_type, task, intermediate_size=64, vocab_size=200, use_cache=False)
    batch = make_batch(task, lengths=[48] * 4 + [length] * 12)

    def stock():
        model.zero_grad()
        with torch.set_grad_enabled(training):
            loss = model(**batch).loss
        if training:
            loss.backward()
        model.zero_grad()

    assert peak_bytes(skipping_padding(model)(stock)) <= peak_bytes(stock)


@given(lengths=st.lists(st.integers(1, 512), min_size=1, max_size=64), by_groups=st.booleans())
def test_each_row_is_in_one_group_and_groups_waste_little(lengths, by_groups):
    lengths = np.array(lengths)
    groups = planning.group_rows(lengths, 256, by_groups)
    assert sorted(np.concatenate(groups)) == list(range(len(lengths)))
    assert all((lengths[rows].max() - lengths[rows]).sum() <= (70 if by_groups else 2) for rows in groups)


@pytest.mark.slow
def test_two_processes_equal_one():
    launch(Path(__file__).with_name("two_processes.py"))
