"""Tiny models and data, and IW-Fit written out as a plain torch loop to compare with."""

import copy
import math
import re
import statistics
import warnings
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.nn import functional as F
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

from iwfit_hf import InstanceWeightedTrainer
from iwfit_hf.padding import planning

RATE, VOCAB, LENGTH = 0.3, 30, 6


def bert(cls=BertForSequenceClassification, dropout=0.0, **fields):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    drops = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    rest = {"vocab_size": VOCAB, "max_position_embeddings": 16, "initializer_range": 0.3, "num_labels": 3}
    return cls(BertConfig(**sizes | drops | rest | fields))


def rows(count=20, extra=False):
    generator = torch.Generator().manual_seed(1)
    ids = torch.randint(1, VOCAB, (count, LENGTH), generator=generator).tolist()
    data = [{"input_ids": row, "labels": row[0] % 3} for row in ids]
    return [row | {"key": f"row-é{n}", "w": n % 4 / 2} for n, row in enumerate(data)] if extra else data


def multi_label_rows(count=20):
    return [row | {"labels": [float(token % 4 == 0) for token in row["input_ids"][:3]]} for row in rows(count)]


def ragged(count=20, longest=LENGTH):
    generator = torch.Generator().manual_seed(2)
    lengths = (1 + (longest - 1) * torch.rand(count, generator=generator) ** 2).round().int().tolist()
    ids = [torch.randint(1, VOCAB, (length,), generator=generator).tolist() for length in lengths]
    return [{"input_ids": row, "labels": row[0] % 3} for row in ids]


def pad(batch, side="right", width=0):
    def padded(name, value):
        size = max(width, *(len(row[name]) for row in batch))
        fills = [[value] * (size - len(row[name])) for row in batch]
        return torch.tensor(
            [row[name] + fill if side == "right" else fill + row[name] for row, fill in zip(batch, fills)]
        )

    ids, listed = padded("input_ids", 0), isinstance(batch[0]["labels"], list)
    labels = padded("labels", -100) if listed else torch.tensor([row["labels"] for row in batch])
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


def skipping_as_for_a_wide_model():
    """The tiny models are so narrow that skipping their padding would rarely be worth it."""
    group_rows = planning.group_rows
    return mock.patch.object(planning, "group_rows", lambda lengths, _, *rest: group_rows(lengths, 2048, *rest))


def arguments(folder, cls=TrainingArguments, batch=8, accumulate=1, epochs=4, **changes):
    """Plain SGD, since Adam would hide a wrong scale."""
    settings = {
        "per_device_train_batch_size": batch,
        "gradient_accumulation_steps": accumulate,
        "num_train_epochs": epochs,
        "optim": "sgd",
        "learning_rate": RATE,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0.0,
        "train_sampling_strategy": "sequential",
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": True,
    }
    return cls(str(folder), **settings | changes)


def make(folder, model=None, data=None, cls=InstanceWeightedTrainer, **options):
    """Options go to the trainer where it takes them, and else to its arguments."""
    own = {"weighting", "finetuning", *Trainer.__init__.__code__.co_varnames}
    for_trainer = {name: options.pop(name) for name in list(options) if name in own}
    if model is None and "model_init" not in for_trainer:
        model = bert()
    return cls(model, arguments(folder, **options), train_dataset=rows() if data is None else data, **for_trainer)


@contextmanager
def warning(pattern):
    """Like `pytest.warns`, but other warnings stay errors meanwhile."""
    seen = []
    with warnings.catch_warnings():
        warnings.filterwarnings("always", f"(?s).*({pattern})", UserWarning)
        show = warnings.showwarning
        warnings.showwarning = lambda text, *rest: (
            seen.append(text) if re.search(pattern, str(text)) else show(text, *rest)
        )
        yield
    assert seen, f"no warning matched {pattern!r}"


def fit(folder, *args, resume=None, warns=None, **options):
    """Any warning of ours is an error, unless it matches one of `warns`, each of which must come."""
    trainer = make(folder, *args, **options)
    with ExitStack() as expecting:
        for pattern in [warns] if isinstance(warns, str) else warns or []:
            expecting.enter_context(warning(pattern))
        trainer.train(resume)
    return trainer


def assert_same_parameters(first, second, tolerance=1e-5):
    first, second = (getattr(one, "model", one) if isinstance(one, Trainer) else one for one in (first, second))
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=tolerance, rtol=0)


def assert_same_history(first, second):
    first, second = first.to_dataset().to_dict(), second.to_dataset().to_dict()
    assert first.pop("id") == second.pop("id")
    torch.testing.assert_close(first, second, atol=1e-5, rtol=0, equal_nan=True)


def assert_same_run(first, second):
    assert_same_parameters(first, second)
    assert_same_history(first.loss_history, second.loss_history)


def std(losses):
    if len(losses) < 2:
        return 0.0
    var = statistics.pvariance(losses)
    return math.sqrt(var + var**2 / (len(losses) - 1))


def cross_entropy(model, batch):
    logits = model(input_ids=torch.tensor([row["input_ids"] for row in batch])).logits
    return F.cross_entropy(logits, torch.tensor([row["labels"] for row in batch]), reduction="none"), [1] * len(batch)


def penalty(model):
    return 0.1 * model.classifier.weight.square().sum()


def relative_to_class(step, label, metric, visits):
    """Divide the metric by the mean of itself and of its class's metrics in earlier steps, which decay."""
    peers = [(0.9 ** (step - 1 - when), value) for when, other, value in visits if other == label and when < step]
    usual = statistics.fmean([metric, *(value for _, value in peers)], [1, *(share for share, _ in peers)])
    return min(metric / usual, 4) if usual else 0


def reference(model, data, rule="soft_mixing", batch=8, epochs=4, row_losses=cross_entropy, **options):
    """Return the trained copy of the model, and each row's losses."""
    model, history, average = copy.deepcopy(model).train(), defaultdict(list), 1.0
    low, high = options.get("bounds", (0, math.inf))
    fixed = options.get("fixed", [1] * len(data))
    optimizer = torch.optim.SGD(options.get("groups", torch.nn.Module.parameters)(model), RATE)
    earlier = []  # the step, the label and the metric of every visit
    for t in range(1, epochs + 1):
        beta = 1 - (t - 1) / (epochs - 1) if epochs > 1 else 1
        for start in range(0, len(data), batch):
            losses, targets = row_losses(model, data[start : start + batch])
            step = (t - 1) * math.ceil(len(data) / batch) + start // batch
            metrics, r = [], []
            for i, (f, n) in enumerate(zip(losses.tolist(), targets), start):
                spread = std(history[i])
                metric = {
                    "uniform": 1,
                    "loss": f,
                    "variance": spread,
                    "hard_mixing": f if t <= options.get("burn_in", 2) else spread,
                    "soft_mixing": beta * f + (1 - beta) * spread,
                    "focal": (1 - math.exp(-f)) ** 2,
                }[rule]
                if options.get("keep_shares"):
                    earlier.append((step, data[i]["labels"], metric))
                    metric = relative_to_class(*earlier[-1], earlier)
                epsilon = options.get("epsilon", 0 if rule == "focal" else average)
                r.append(min(max(metric + epsilon, low), high) * fixed[i] * n)
                if n:
                    metrics.append(metric)
                    history[i].append(f)
            average = max(0.9 * average + 0.1 * statistics.mean(metrics), 1e-6)
            optimizer.zero_grad()
            ((torch.tensor(r) * losses).sum() / (sum(r) or 1) + options.get("penalty", lambda _: 0)(model)).backward()
            options.get("before_step", lambda *_: None)(optimizer, step)
            optimizer.step()
    return model, history
