"""What a reviewer needs to see of a row. A new kind of task is a file beside this, and a line in `SECTIONS`."""

from .base import Section
from .classes import Classes
from .scores import Scores
from .several import SeveralLabels

SECTIONS: dict[str, Section] = {  # by the task's name
    "single_label_classification": Classes(),
    "multi_label_classification": SeveralLabels(),
    "regression": Scores(),
}
