"""Instance-weighted fine-tuning (IW-Fit) and ULMFiT for the Hugging Face Trainer."""

from .classifier import TextClassifier
from .data.loading import load_text_dataset
from .finetuning.config import FineTuningConfig
from .history.callback import LossHistoryCallback
from .history.history import LossHistory
from .jobs.transfer import TransferJob
from .models import (
    AWDLSTMConfig,
    AWDLSTMForCausalLM,
    AWDLSTMForSequenceClassification,
    AWDLSTMModel,
    LSTMConfig,
    LSTMForSequenceClassification,
    LSTMModel,
    TextCNNConfig,
    TextCNNForSequenceClassification,
    TextCNNModel,
)
from .models.tokenizer import train_word_tokenizer
from .models.vectors import load_word_vectors
from .report.corrections import apply_corrections
from .report.writing import report_table, write_report
from .trainer import InstanceWeightedSeq2SeqTrainer, InstanceWeightedTrainer
from .ulmfit.job import ULMFiTJob
from .utils.messages import InputError
from .weighting.config import WeightingConfig
from .weighting.rules import RuleInputs

__all__ = [
    "AWDLSTMConfig",
    "AWDLSTMForCausalLM",
    "AWDLSTMForSequenceClassification",
    "AWDLSTMModel",
    "FineTuningConfig",
    "InputError",
    "InstanceWeightedSeq2SeqTrainer",
    "InstanceWeightedTrainer",
    "LSTMConfig",
    "LSTMForSequenceClassification",
    "LSTMModel",
    "LossHistory",
    "LossHistoryCallback",
    "RuleInputs",
    "TextCNNConfig",
    "TextCNNForSequenceClassification",
    "TextCNNModel",
    "TextClassifier",
    "TransferJob",
    "ULMFiTJob",
    "WeightingConfig",
    "apply_corrections",
    "load_text_dataset",
    "load_word_vectors",
    "report_table",
    "train_word_tokenizer",
    "write_report",
]


def __getattr__(name: str) -> type:
    """Import the trainer for TRL on first use. It is not in `__all__`, so that `import *` works without TRL."""
    if name == "InstanceWeightedSFTTrainer":
        from .sft import InstanceWeightedSFTTrainer

        return InstanceWeightedSFTTrainer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
