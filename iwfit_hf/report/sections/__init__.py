"""How the report ranks and shows the rows of each task. A new task is a file beside this, and a line in `SECTIONS`."""

from .base import Columns, RowDecoder, Section
from .multi_label import MultiLabelSection
from .regression import RegressionSection
from .single_label import SingleLabelSection
from .spans import SpanSection
from .tokens import GenerationSection, TaggingSection

__all__ = ["SECTIONS", "Columns", "RowDecoder", "Section"]

# The keys are the names of the tasks.
SECTIONS: dict[str, Section] = {
    "single_label_classification": SingleLabelSection(),
    "multi_label_classification": MultiLabelSection(),
    "regression": RegressionSection(),
    "tokens": TaggingSection(),
    "sequence_to_sequence": GenerationSection(causal=False),
    "next_token": GenerationSection(causal=True),
    "spans": SpanSection(),
}
