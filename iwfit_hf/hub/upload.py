"""The one way to the Hub: each upload checks the repository as it is then, and leaves out what is private."""

import glob
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial, wraps
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo, HfApi
from huggingface_hub.errors import HfHubHTTPError
from tokenizers.models import WordLevel
from transformers import PreTrainedModel, PreTrainedTokenizerBase, PreTrainedTokenizerFast, Trainer, TrainerCallback
from transformers.utils import hf_api

from ..finetuning.mean_pooling import reads_mean
from ..history.storage import PRIVATE_FOLDER
from ..utils.files import write_text
from ..utils.messages import InputError, say, warn
from ..utils.workarounds import replaced, tokenizer_of
from .card import completed_card

_PRIVATE_PATTERNS = [f"{PRIVATE_FOLDER}/", "_stages/", "checkpoint-*/"]
_FILES_OF_A_NEW_REPO = {".gitattributes", ".gitignore", "README.md", "LICENSE"}
# Names the repository that holds a part of this folder's model, so that its next upload may replace that part.
UNFINISHED_UPLOAD = f"{PRIVATE_FOLDER}/unfinished_upload.txt"


def _lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8").splitlines() if path.exists() else []


def hide_private_files(folder: Path, patterns: Sequence[str] = _PRIVATE_PATTERNS) -> None:
    """Keep texts and histories out of git and of `hf upload`, which honours only the .gitignore at the root."""
    lines = _lines(folder / ".gitignore")
    missing = [pattern for pattern in patterns if pattern not in lines]
    if missing:
        write_text(folder / ".gitignore", "\n".join([*lines, *missing, ""]))


def wants_private(requested: bool | None, tokenizer: object) -> bool | None:
    """Return whether the repository should be private. None leaves that to the Hub's default.

    Unless the user has chosen, it is private if the vocabulary may have been made from their texts: if it holds whole
    words, or was built in this process and not loaded.
    """
    if requested is not None or not isinstance(tokenizer, PreTrainedTokenizerFast):
        return requested
    if isinstance(tokenizer.backend_tokenizer.model, WordLevel) or not tokenizer.name_or_path:
        return True
    return None


def model_files(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Return glob patterns for the files that Trainer writes for this model, its card and TensorBoard's logs."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, state_dict={})
        tokenizer.save_pretrained(folder)
        names = list(map(glob.escape, os.listdir(folder)))
    weights = ["model.safetensors", "model-?????-of-?????.safetensors", "model.safetensors.index.json"]
    # An adapter names its base on the Hub, which lacks the layer that takes the mean. Only the merged model is right.
    adapter = [] if reads_mean(model.config) else ["adapter_model.safetensors", "adapter_config.json"]
    return [*names, *weights, *adapter, "training_args.bin", "README.md", "runs/*events.out.tfevents.*"]


@dataclass(frozen=True)
class Uploader(TrainerCallback):
    """Uploads a run's files. A job hands its own to the trainer, among the callbacks.

    Attributes:
        folder: The run's `output_dir`.
        private: Whether the repository must be private.
        may_replace: Whether the repository may hold a model from elsewhere.
        only: Glob patterns for what may leave the folder. By default, all but histories, texts and checkpoints.
    """

    folder: Path
    private: bool | None = None
    may_replace: bool = True
    only: list[str] | None = None

    def check(self, repo: str, token: str | None, revision: str | None) -> None:
        """Raise unless the model may go to the repository. `create_repo` checks nothing if it exists."""
        try:
            hf_api().auth_check(repo, token=token, write=True)
        except HfHubHTTPError as error:
            if error.response.status_code in (401, 403):  # any other answer says nothing about access
                raise PermissionError(
                    f"This login may not write to {repo}. Use a token with write access (`hf auth login`), or another "
                    "hub_model_id."
                ) from error
        if self.private and not hf_api().model_info(repo, token=token).private:
            raise InputError(
                f"{repo} is public, and this model is to be private, because you said so or because its vocabulary "
                "holds words of your texts. Make the repository private, or choose another hub_model_id. To publish "
                "the model, pass --hub_private_repo false to a command, or private=False to push_to_hub."
            )
        if not self.may_replace and repo not in _lines(self.folder / UNFINISHED_UPLOAD):
            files = set(hf_api().list_repo_files(repo, token=token, revision=revision)) - _FILES_OF_A_NEW_REPO
            if files:
                raise InputError(
                    f"{repo} already holds a model ({min(files)}). Name another repository with --hub_model_id, or "
                    "this one to replace that model."
                )

    def upload_folder(
        self, repo_id: str, folder_path: str | Path, token: str | None, revision: str | None, **options: Any
    ) -> CommitInfo:
        """Check the repository, and upload. The arguments are those of `HfApi.upload_folder`."""
        self.check(repo_id, token, revision)
        if not self.may_replace:
            write_text(self.folder / UNFINISHED_UPLOAD, repo_id)
        if Path(folder_path) == self.folder:
            # Trainer's own patterns miss the folders of a hyperparameter search's trials.
            ignored = [*options.get("ignore_patterns", []), f"*/{PRIVATE_FOLDER}/*", "*/checkpoint-*/*"]
            if _lines(self.folder / ".gitignore") == _PRIVATE_PATTERNS:
                ignored.append(".gitignore")  # On the Hub it would block the checkpoints that `hub_strategy` asks for.
            options |= {"ignore_patterns": ignored, "allow_patterns": self.only}
        # By the class, since `PublishingTrainer` replaces the method of this instance.
        return HfApi.upload_folder(
            hf_api(), repo_id=repo_id, folder_path=folder_path, token=token, revision=revision, **options
        )


def print_upload_location(repo: str, token: str | None) -> None:
    """Print where the model was uploaded, and who can see it."""
    private = hf_api().model_info(repo, token=token).private
    audience = "private: only you and your organization can see it" if private else "public: anyone can see it"
    say(f"The model went to {hf_api().endpoint}/{repo}, which is {audience}.")


class UnsavedToken(str):
    """An access token that is pickled as None, since Trainer uploads its pickled arguments as training_args.bin."""

    def __reduce__(self) -> tuple:
        return type(None), ()

    def __deepcopy__(self, _: dict) -> "UnsavedToken":
        return self


def _in_background(upload: Callable[[], CommitInfo]) -> Future[CommitInfo]:
    """Start the upload. Trainer never reads its result, so a refusal or a failure becomes a warning."""

    def upload_or_warn() -> CommitInfo:
        try:
            return upload()
        except Exception as error:
            warn(f"Nothing was uploaded. {error}")
            raise

    return hf_api().run_as_future(upload_or_warn)


class PublishingTrainer(Trainer):
    """A `Trainer` whose uploads go through an `Uploader`, and whose card says how the model was trained."""

    hub_model_id: str | None
    completing_card = staticmethod(completed_card)  # which a caller may replace, to say more in the card
    _private: bool | None = None  # the latest choice that was passed to a method; it holds for later uploads too

    def _uploader(self) -> Uploader:
        requested = self.args.hub_private_repo if self._private is None else self._private
        given = (callback for callback in self.callback_handler.callbacks if isinstance(callback, Uploader))
        uploader = next(given, Uploader(Path(self.args.output_dir)))
        return replace(uploader, private=wants_private(requested, tokenizer_of(self)))

    @contextmanager
    def _checked_uploads(self) -> Iterator[None]:
        """Send Trainer's calls of `upload_folder`, for which it has no hook, to the `Uploader`."""
        uploader = self._uploader()

        def upload_folder(run_as_future: bool = False, **options: Any) -> CommitInfo | Future[CommitInfo]:
            upload = partial(uploader.upload_folder, **options)
            return _in_background(upload) if run_as_future else upload()

        with replaced(hf_api(), upload_folder=upload_folder):
            yield

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        if private is not None:
            self._private = private
        uploader = self._uploader()
        with replaced(self.args, hub_private_repo=uploader.private):
            super().init_hf_repo(token)
        if self.hub_model_id is not None:  # which it is in the main process alone
            repo, self.hub_model_id = self.hub_model_id, None  # After a refusal, the user may name another.
            uploader.check(repo, token or self.args.hub_token, self.args.hub_revision)
            self.hub_model_id = repo

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **kwargs: Any,
    ) -> CommitInfo | Future[CommitInfo]:
        """As `Trainer.push_to_hub`, but a model that is to be private never goes to a public repository."""
        if private is not None:
            self._private = private
        token = token or self.args.hub_token
        if self.hub_model_id is not None and not blocking:  # so that a refusal is raised here too
            self._uploader().check(self.hub_model_id, token, revision or self.args.hub_revision)
        with self._checked_uploads():
            commit = super().push_to_hub(commit_message, blocking, token, revision, **kwargs)
        if self.hub_model_id is not None:
            print_upload_location(self.hub_model_id, token)
        return commit

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self.args.should_save:
            for code in Path(checkpoint_folder).glob("*.py"):  # Trainer would push the config without its remote code.
                shutil.copy(code, self.args.output_dir)
        with self._checked_uploads():
            super()._push_from_checkpoint(checkpoint_folder)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        if isinstance(self.args.hub_token, str):
            self.args.hub_token = UnsavedToken(self.args.hub_token)
        super().save_model(*args, **kwargs)

    @wraps(Trainer.create_model_card)
    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        if self.is_world_process_zero():
            with self.completing_card(self):
                super().create_model_card(*args, **kwargs)
