"""The length of an epoch, which Trainer works out but does not tell its callbacks."""

import math
from typing import Any

from transformers import TrainingArguments
from transformers.trainer_utils import has_length


def steps_per_epoch(args: TrainingArguments, loader: Any) -> int | None:
    """None for a stream of unknown length."""
    return math.ceil(len(loader) / args.gradient_accumulation_steps) if has_length(loader) else None
