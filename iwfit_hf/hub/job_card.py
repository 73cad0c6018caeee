"""Fills in what a job knows and Trainer's model card leaves open, so that a stranger can use the model."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from ..data.problems import PROBLEM_DESCRIPTIONS
from ..evaluation.problems import ClassificationProblem, MultiLabelProblem, problem_for
from ..jobs.results import BASELINE
from ..utils.files import write_text
from ..utils.messages import listing
from .card import escape_markup

_MODEL_LINE = re.compile(r"(?m)^MODEL = .*$")


def _usage(config: PreTrainedConfig) -> str:
    """Write the snippet that runs the model without this package. `set_model_name` fills in its `MODEL`."""
    requirements = "It needs `pip install transformers torch`"
    pipeline_arguments = '"text-classification", model=MODEL'
    if hasattr(config, "auto_map"):
        requirements += ", and runs the code in this folder"
        pipeline_arguments += ", trust_remote_code=True"
    is_pair = config.iwfit_columns["text_pair"]
    text = '{"text": "A first text.", "text_pair": "A second text."}' if is_pair else '"A text to label."'
    top_k = ", top_k=None" if isinstance(problem_for(config), MultiLabelProblem) else ""
    return f"""{requirements}.

```python
from transformers import pipeline

MODEL = ""
classify = pipeline({pipeline_arguments})
print(classify({text}, truncation=True{top_k}))
```"""


def complete_card(folder: Path, config: PreTrainedConfig, max_length: int, results: Mapping[str, Any]) -> None:
    """Replace the placeholders of the card that Trainer has written to the folder."""
    problem = problem_for(config)
    description = f"It predicts {PROBLEM_DESCRIPTIONS[problem.name]}, from up to {max_length:,} tokens of text."
    if isinstance(problem, ClassificationProblem):
        description += f" The labels are: {listing(map(escape_markup, problem.output_names), max_items=1000)}."
    else:
        description += " Scores are in the data's units, but the losses in the table of training results are not."
    data = f"It was fine-tuned on {results['train_samples']:,} rows, and tested on {results['test_samples']:,} others."
    scores = [f"| this model | {results[f'test_{problem.main_metric}']:.4f} |"]
    if "test_samples_as_given" in results:
        data += (
            f" The test rows were corrected after a review; there were {results['test_samples_as_given']:,} before it."
        )
        as_given = results[f"test_{problem.main_metric}_as_given"]
        scores.append(f"| this model, on the test rows before their correction | {as_given:.4f} |")
    scores.append(f"| {BASELINE} | {results[f'baseline_{problem.main_metric}']:.4f} |")
    constant = results.get("test_majority_baseline", results.get("test_mean_baseline_rmse"))
    scores.append(f"| the same answer for every text | {constant:.4f} |")
    sections = {
        "Model description": description,
        "Intended uses & limitations": f"{_usage(config)}\n\nIts scores hold for texts like those it was trained on.",
        "Training and evaluation data": "\n".join(
            [data, "", f"| | test {problem.main_metric} |", "|---|---|", *scores]
        ),
    }

    card = (folder / "README.md").read_text(encoding="utf-8")
    for title, content in sections.items():
        card = card.replace(f"## {title}\n\nMore information needed", f"## {title}\n\n{content}")
    # The log has the loss before calibration, and that of scores in standard units.
    card = re.sub(r"(?m)^- Loss: .*$", f"- Loss: {results['eval_loss']:.4f}", card, count=1)
    write_text(folder / "README.md", card)
    set_model_name(folder, folder.absolute().name)


def set_model_name(folder: Path, name: str) -> None:
    """Have the card's snippet load that folder or repository."""
    path = folder / "README.md"
    if path.exists():
        write_text(path, _MODEL_LINE.sub(lambda _: f"MODEL = {json.dumps(name)}", path.read_text(encoding="utf-8")))
