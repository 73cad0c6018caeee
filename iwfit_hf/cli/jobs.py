"""The jobs of `iwfit train` and `iwfit ulmfit`, which users' scripts take step by step."""

from collections.abc import Sequence
from typing import Any, Self

from ..jobs.job import Job
from ..jobs.transfer import Transfer, TransferSettings
from ..jobs.ulmfit import ULMFiT, ULMFiTSettings
from ..messages import plain_errors
from . import flags


class _Command(Job):
    _parser: tuple[str, Any, str]

    @classmethod
    def from_command_line(cls, argv: Sequence[str] | None = None) -> Self:
        """Read the flags and the data, and build the model. Bad input ends the program here, with a message."""
        command, kind, second = cls._parser
        with plain_errors():
            flags.begin(given := flags.parse(flags.job_parser(command, cls.__doc__, kind, second), argv))
            return cls(kind.completed(given))


class TransferJob(_Command, Transfer):
    """Pre-train on a source, fine-tune on a target with instance weights, and save a model folder."""

    _parser = "train", TransferSettings, "source_"


class ULMFiTJob(_Command, ULMFiT):
    """Train a language model on general text, fine-tune it on the target's text, and train a classifier on it."""

    _parser = "ulmfit", ULMFiTSettings, "general_"
