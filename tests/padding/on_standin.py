"""Counts the work of one forward and backward pass of BERT-base on the stand-in device, and prints it as JSON.

The model is 4 wide and its rows are 1/16 as long, to be quick. That changes no count of operations or reads, and
no ratio of multiply-adds. The least work that is worth skipping is scaled alike.
"""

import json
from contextlib import nullcontext

import torch

from iwfit_hf.padding import planning, skipping_padding

from tests.devices import standin
from tests.padding.support import Work, build, make_batch

# The numbers of tokens in 32 Yelp reviews.
LENGTHS = [54, 64, 170, 42, 33, 27, 90, 65, 78, 314, 207, 43, 60, 243, 77, 45]
LENGTHS += [222, 512, 49, 126, 91, 197, 57, 124, 121, 175, 229, 63, 323, 322, 238, 249]


def count(model, batch, skipping):
    batch = {name: values.to(standin.DEVICE) for name, values in batch.items()}
    model.zero_grad()
    standin.state.reads = 0
    with skipping_padding(model) if skipping else nullcontext(), Work() as work:
        model(**batch).loss.backward()
    counts = {name: getattr(work, name) for name in ("multiply_adds", "operations", "kernels")}
    counts["reads"] = standin.state.reads
    return counts, torch.cat([parameter.grad.cpu().flatten() for parameter in model.parameters()])


if __name__ == "__main__":
    planning.MIN_SKIPPED_WORK_ON_ACCELERATOR *= (4 / 768) ** 2 / 16
    torch.manual_seed(0)
    sizes = {"hidden_size": 4, "intermediate_size": 16, "num_attention_heads": 1, "num_hidden_layers": 12}
    model = build("bert", "rows", **sizes).to(standin.DEVICE)
    width = max(LENGTHS) // 16
    lengths = {
        "reviews": [length // 16 for length in LENGTHS],
        "little_padding": [width] * 31 + [2],
        "no_padding": [width] * 32,
    }
    results = {}
    for name, row_lengths in lengths.items():
        batch = make_batch("rows", lengths=row_lengths, width=width)
        stock, expected = count(model, batch, skipping=False)
        ours, gradients = count(model, batch, skipping=True)
        results[name] = {"stock": stock, "ours": ours, "gap": (gradients - expected).abs().max().item()}
    print(json.dumps(results))
