"""Sends a job's model to the Hub."""

import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.trainer_utils import unwrap_peft_model
from transformers.utils import hf_api

from ..hub.card import set_model_name
from ..hub.upload import UNFINISHED_UPLOAD, Uploader, model_files, print_upload_location, wants_private
from ..utils.messages import InputError
from . import backbones
from .flags import HubSettings
from .folder import is_finished
from .results import read_results, why_useless, write_results


def model_uploader(
    settings: HubSettings, folder: str | Path, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase
) -> Uploader:
    """Return an uploader for the model's files alone. It replaces a model only in a repository that the user named."""
    private = wants_private(settings.hub_private_repo, tokenizer)
    files = model_files(unwrap_peft_model(model), tokenizer)
    return Uploader(Path(folder), private, may_replace=bool(settings.hub_model_id), only=files)


def open_repo(settings: HubSettings, uploader: Uploader) -> str:
    """Create the repository if need be, check that the model may go there, and return its full name."""
    name = settings.hub_model_id or uploader.folder.absolute().name
    try:
        validate_repo_id(name)
        hf_api().whoami()  # A command has put any --hub_token in the environment.
        repo = hf_api().create_repo(name, private=uploader.private, exist_ok=True).repo_id
    except HFValidationError as error:
        raise InputError(f"{name!r} cannot name a repository. Choose one with --hub_model_id. {error}") from error
    except Exception as error:  # no token, a refused one, or no connection
        raise InputError(
            f"Pushing needs a login with write access to {name}: run `hf auth login`, or set HF_TOKEN. {error}"
        ) from error
    if settings.hub_revision and not hf_api().revision_exists(repo, settings.hub_revision):
        raise InputError(f"{repo} has no branch {settings.hub_revision}. Create it, or leave out --hub_revision.")
    uploader.check(repo, None, settings.hub_revision)
    return repo


def push_model(settings: HubSettings, uploader: Uploader, results: Mapping[str, Any]) -> None:
    """Upload the model's files, and the results. Those are not in the folder yet if the job has still to finish."""
    repo = open_repo(settings, uploader)
    folder = uploader.folder
    upload = partial(uploader.upload_folder, repo, token=None, revision=settings.hub_revision)
    set_model_name(folder, repo)
    try:
        # An adapter that was pushed during training would be loaded in place of the merged model.
        upload(folder, delete_patterns="adapter_*")
        with tempfile.TemporaryDirectory() as scratch:
            write_results(Path(scratch), dict(results))
            upload(scratch)
    except OSError as error:  # which includes the Hub's refusals
        raise InputError(
            f"The upload to {repo} failed ({error}). Repeat the command, for a job with --resume_from_checkpoint true."
        ) from error
    (folder / UNFINISHED_UPLOAD).unlink(missing_ok=True)
    print_upload_location(repo, None)


def require_useful(results: Mapping[str, Any], folder: Path) -> None:
    reason = why_useless(results)
    if reason:
        raise InputError(f"{reason}, so it is not pushed. It is in {folder}. Train longer, or on more rows.")


def push(folder: str, settings: HubSettings) -> None:
    """Upload the finished job in the folder, for `iwfit push`."""
    if not is_finished(folder):
        raise InputError(f"{folder} holds no finished job. Name the --output_dir of one, or resume it first.")
    results = read_results(Path(folder))
    require_useful(results, Path(folder))
    tokenizer = backbones.load_saved_tokenizer(folder, settings.trust_remote_code)
    model = backbones.load_classifier(folder, tokenizer, settings.trust_remote_code)
    push_model(settings, model_uploader(settings, folder, model, tokenizer), results)
