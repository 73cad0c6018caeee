"""A row's loss. A new task is a file beside this one, and a line in `TASKS`."""

from .base import Task
from .multi_label import MultiLabel
from .next_token import NextToken
from .regression import Regression
from .scored_tokens import ScoredTokens
from .single_label import SingleLabel
from .spans import Spans
from .tokens import Tokens

TASKS: list[Task] = [  # of two that are as likely, the earlier is tried first
    Spans(),
    ScoredTokens(),
    SingleLabel(),
    MultiLabel(),
    Regression(),
    Tokens(),
    NextToken(),
]
