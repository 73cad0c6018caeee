"""The jobs of `iwfit train` and `iwfit ulmfit`, built from a command line."""

from collections.abc import Sequence
from typing import ClassVar, Self

from ..jobs.folder import stored_defaults
from ..jobs.job import Job
from ..jobs.transfer import Transfer, TransferSettings
from ..ulmfit.job import ULMFiT, ULMFiTSettings
from ..utils.messages import plain_errors
from .flags import JobParser, start_command


class _CommandLineJob(Job):
    _settings_class: ClassVar[type[TransferSettings] | type[ULMFiTSettings]]
    _data_prefix: ClassVar[str]

    @classmethod
    def from_command_line(cls, argv: Sequence[str] | None = None) -> Self:
        """Parse the flags, read the data and build the model. Bad input ends the program with a message.

        Args:
            argv: The flags. By default, those of `sys.argv`.
        """
        command = cls._settings_class.command
        description = (cls.__doc__ or "").partition("\n")[0]
        with plain_errors():
            flags = start_command(JobParser(command, description, cls._settings_class, cls._data_prefix), argv)
            return cls(cls._settings_class.from_user_flags(flags, stored_defaults(flags, command)))


class TransferJob(_CommandLineJob, Transfer):
    """Train a classifier on a target, after any pre-training on a source, and save a model folder.

    This is `iwfit train` step by step, for a script that builds the trainer itself.

    Example:
        ```python
        job = TransferJob.from_command_line(["--target", "reviews.csv", "--output_dir", "out"])
        job.pretrain()
        arguments = job.trainer_arguments()
        trainer = InstanceWeightedTrainer(**arguments, weighting=job.weighting, finetuning=job.finetuning)
        accuracy_before = job.test_accuracy(trainer)
        trainer.train(job.checkpoint)
        job.finish(trainer, accuracy_before)
        ```
    """

    _settings_class = TransferSettings
    _data_prefix = "source_"


class ULMFiTJob(_CommandLineJob, ULMFiT):
    """Train a language model on general text, fine-tune it on the target's text, and train a classifier on it.

    This is `iwfit ulmfit` step by step. It has the same methods as `TransferJob`.

    Example:
        ```python
        job = ULMFiTJob.from_command_line(["--general", "corpus.txt", "--target", "reviews.csv"])
        job.pretrain()  # trains both language models
        ```
    """

    _settings_class = ULMFiTSettings
    _data_prefix = "general_"
