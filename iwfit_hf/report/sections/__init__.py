"""What a reviewer needs to see of a row. A new kind of task is a file beside this, and a line in `SECTIONS`."""

from .base import Section, Source
from .classes import Classes
from .scores import Scores
from .several import SeveralLabels
from .spans import Answered
from .tokens import Answers, Tags

__all__ = ["SECTIONS", "Section", "Source"]
SECTIONS: dict[str, Section] = {  # by the task's name
    "single_label_classification": Classes(),
    "multi_label_classification": SeveralLabels(),
    "regression": Scores(),
    "tokens": Tags(),
    "sequence_to_sequence": Answers(),
    "next_token": Answers(causal=True),
    "spans": Answered(),
}
