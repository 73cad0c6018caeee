"""Keeps access tokens, loss histories and unrelated files out of Trainer's uploads, and checks the repository."""

import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo
from huggingface_hub.errors import HfHubHTTPError
from tokenizers.models import WordLevel
from transformers import PreTrainedModel, PreTrainedTokenizerBase, PreTrainedTokenizerFast, TrainingArguments
from transformers.utils import hf_api

from ..history.storage import PRIVATE_FOLDER
from ..utils.messages import InputError, say
from ..utils.workarounds import replaced


class UnsavedToken(str):
    """An access token that is pickled as None, since Trainer uploads its pickled arguments as training_args.bin."""

    def __reduce__(self) -> tuple:
        return type(None), ()

    def __deepcopy__(self, _: dict) -> "UnsavedToken":
        return self


def keep_token_unsaved(args: TrainingArguments) -> None:
    """Make sure that `args.hub_token` is not written to training_args.bin."""
    if isinstance(args.hub_token, str):
        args.hub_token = UnsavedToken(args.hub_token)


def copy_model_code(checkpoint: str, output_dir: str) -> None:
    """Copy a checkpoint's remote code to `output_dir`. During training, Trainer would push the config without it."""
    for code in Path(checkpoint).glob("*.py"):
        shutil.copy(code, output_dir)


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


def check_repo(repo: str, token: str | None, private: bool | None) -> None:
    """Raise unless the token may write to the repository, and it is private if it should be.

    `create_repo` checks neither: on an existing repository it succeeds for any reader, and changes nothing.
    """
    try:
        hf_api().auth_check(repo, token=token, write=True)
    except HfHubHTTPError as error:
        if error.response.status_code in (401, 403):  # any other answer says nothing about access
            raise PermissionError(
                f"This login may not write to {repo}. Use a token with write access (`hf auth login`), or another "
                "hub_model_id."
            ) from error
    if private and hf_api().model_info(repo, token=token).private is False:
        raise InputError(
            f"{repo} is public, and this model is to be private, by hub_private_repo or because its vocabulary holds "
            "words of your texts. Make the repository private, choose another hub_model_id, or set hub_private_repo "
            "to false."
        )


def print_upload_location(repo: str, token: str | None) -> None:
    """Print where the model was uploaded, and who can see it."""
    private = hf_api().model_info(repo, token=token).private
    audience = "private: only you and your organization can see it" if private else "public: anyone can see it"
    say(f"The model went to {hf_api().endpoint}/{repo}, which is {audience}.")


def model_files(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Return glob patterns for the files that Trainer writes for this model, its card and TensorBoard's logs."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, state_dict={})
        tokenizer.save_pretrained(folder)
        names = list(map(glob.escape, os.listdir(folder)))
    weights = ["model.safetensors", "model-?????-of-?????.safetensors", "model.safetensors.index.json"]
    adapter = ["adapter_model.safetensors", "adapter_config.json"]
    return [*names, *weights, *adapter, "training_args.bin", "README.md", "runs/*events.out.tfevents.*"]


@contextmanager
def filtered_uploads(folder: str, allow_patterns: list[str] | None) -> Iterator[None]:
    """Within this context, an upload of `folder` leaves out nested private folders and checkpoints.

    Trainer's own patterns cannot be changed, and miss the folders of a hyperparameter search's trials. If there are
    `allow_patterns`, only files that match one are uploaded.
    """
    upload_folder = hf_api().upload_folder

    def upload_filtered(**kwargs: Any) -> CommitInfo | Future[CommitInfo]:
        if kwargs["folder_path"] == folder:
            nested = [f"*/{PRIVATE_FOLDER}/*", "*/checkpoint-*/*"]
            kwargs["ignore_patterns"] = [*kwargs.get("ignore_patterns", []), *nested]
            kwargs["allow_patterns"] = allow_patterns
        return upload_folder(**kwargs)

    with replaced(hf_api(), upload_folder=upload_filtered):
        yield
