"""What the benchmarks share: real batches, and timing that interleaves the rivals so that drift hits all alike."""

import gc
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import datasets
import torch
from filelock import FileLock
from torch.profiler import ProfilerActivity, profile

RESULTS = Path(__file__).parent / "results"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def now() -> float:
    """The clock, once the GPU has caught up."""
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def read_texts(folder: str) -> list[str]:
    return list(datasets.load_dataset(folder, split="train")["text"])


def random_batches(texts: list[str], tokenizer: Any, count: int, max_length: int, size: int = 32) -> list[dict]:
    generator = torch.Generator().manual_seed(0)
    batches = []
    for rows in torch.randperm(len(texts), generator=generator)[: count * size].split(size):
        chosen = [texts[row] for row in rows]
        batch = tokenizer(chosen, padding=True, truncation=True, max_length=max_length, return_tensors="pt")
        batch["labels"] = torch.randint(5, (size,), generator=generator)
        batches.append(dict(batch.to(DEVICE)))
    return batches


def training_step(model: torch.nn.Module, loss: Callable[[Any], torch.Tensor]) -> Callable[[Any], None]:
    optimizer = torch.optim.Adam(model.to(DEVICE).parameters(), weight_decay=1e-4, fused=True)

    def step(batch: Any) -> None:
        model.train()
        loss(batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def seconds_per_batch(
    steps: Mapping[str, Callable[[Any], Any]], batches: Sequence, rounds: int = 3
) -> dict[str, float]:
    """The mean over the batches of each batch's median time over the rounds."""
    times: dict[str, list[list[float]]] = {name: [[] for _ in batches] for name in steps}
    for step in steps.values():
        step(batches[0])
    for _ in range(rounds):
        for number, batch in enumerate(batches):
            for name, step in steps.items():
                start = now()
                step(batch)
                times[name][number].append(now() - start)
    return {name: statistics.mean(map(statistics.median, taken)) for name, taken in times.items()}


def peak_megabytes(call: Callable[[], Any]) -> float:
    """The most tensor memory that `call` holds at once, beyond what was held before it."""
    if DEVICE == "cuda":
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        call()
    events = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item() / 2**20


def save(name: str, results: dict) -> None:
    if DEVICE == "cuda":
        name, results = f"{name}_gpu", {"gpu": torch.cuda.get_device_name(), **results}
    text = json.dumps(json.loads(json.dumps(results), parse_float=lambda x: float(f"{float(x):.4g}")), indent=1)
    print(text)
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.json").write_text(text + "\n")


def saved(name: str) -> dict:
    return json.loads((RESULTS / f"{name}.json").read_text())


def grid(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Format a Markdown table for the docs."""
    head, *body = ("| " + " | ".join(row) + " |" for row in [header, *rows])
    return "\n".join([head, "|" + "---|" * len(header), *body])


def record(benchmark: str, name: str, key: str, value: dict) -> None:
    """Add one result to a benchmark's file, which several processes may be filling at once."""
    path = RESULTS / f"{benchmark}.json"
    with FileLock(Path(tempfile.gettempdir(), f"iwfit-{benchmark}.lock")):
        results = json.loads(path.read_text()) if path.exists() else {}
        results.setdefault(name, {})[key] = value
        path.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")
