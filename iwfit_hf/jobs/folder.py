"""A job's output folder: who may use it, and what may be resumed from it."""

from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout
from transformers import TrainingArguments

from ..files import read_versioned, versioned_json, write_text
from ..history.resuming import STATE_FILE, last_complete_checkpoint, require_whole
from ..history.storage import PRIVATE_FOLDER
from ..messages import listing, say
from .description import Description, describe
from .settings import Flags, Settings

FORMAT_VERSION = 1
RESULTS = "all_results.json"  # written last: a job or a stage is finished if and only if its folder has it
RECORD, _LOCK = f"{PRIVATE_FOLDER}/job.json", f"{PRIVATE_FOLDER}/job.lock"
_WORK = ("checkpoint-*", "_stages/*/*")
_MODEL_FILES = ("config.json", "adapter_config.json", "*.safetensors", "pytorch_model*.bin", *_WORK)
_OTHER_FILES = ("README.md", RESULTS, "tokenizer.json", "*.py", f"{PRIVATE_FOLDER}/*.safetensors")


def lock(folder: Path, name: str) -> ExitStack:
    """The system frees it when its process ends. Within one process it is shared, so a notebook can try again."""
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    held = ExitStack()
    try:
        held.enter_context(FileLock((folder / name).resolve(), blocking=False, thread_local=False, is_singleton=True))
    except Timeout:
        raise ValueError(
            f"Another job is using {folder}. Wait for it to end, or choose another --output_dir."
        ) from None
    return held


def is_finished(folder: str | Path) -> bool:
    return Path(folder, RESULTS).exists()


def checkpoint(args: TrainingArguments) -> str | None:
    wanted = args.resume_from_checkpoint
    return last_complete_checkpoint(args.output_dir) if str(wanted).lower() == "true" else wanted


def latest_saved(args: TrainingArguments, stage: str) -> str | Path | None:
    """The checkpoint that is to be resumed, or else that stage's folder if it is finished."""
    folder = Path(args.output_dir, "_stages", stage)
    return checkpoint(args) or (folder if is_finished(folder) else None)


def _first(folder: Path, *patterns: str) -> Path | None:
    return next((path.relative_to(folder) for name in patterns for path in folder.glob(name)), None)


def _check_contents(args: TrainingArguments) -> None:
    folder, wanted = Path(args.output_dir), args.resume_from_checkpoint
    # A job has a config in its folder while it pushes, and just before it ends.
    if wanted and (
        is_finished(folder) or (_first(folder, "config.json") and not _first(folder, RECORD, "checkpoint-*"))
    ):
        raise ValueError(
            f"--output_dir {folder} already holds a finished model, so there is nothing to resume. To train it "
            "further, pass it as --model_name_or_path with another --output_dir."
        )
    if not wanted and (found := _first(folder, *_MODEL_FILES)):
        raise ValueError(
            f"--output_dir {folder} already holds a model ({found}). Choose another folder, or go on with an "
            "interrupted run by --resume_from_checkpoint true."
        )
    if not (wanted and _first(folder, RECORD, *_WORK)) and (found := _first(folder, *_OTHER_FILES)):
        raise ValueError(f"--output_dir {folder} holds {found}, which could be overwritten. Choose another folder.")


def require_outside(folder: Path, flags: Flags) -> None:
    for data in filter(None, map(flags.get, ("source", "target", "general"))):
        if folder.resolve().is_relative_to(Path(data).expanduser().resolve()):
            raise ValueError(f"--output_dir {folder} is inside {data}, and would be read as data. Move it elsewhere.")


def _require_same_job(folder: Path, now: dict) -> None:
    if not (folder / RECORD).exists():
        say(f"{folder} has no record of its flags and files, so only its labels are checked.")
        return
    was = read_versioned(folder / RECORD, FORMAT_VERSION)
    changes = list(
        Description(now["settings"], now["files"]).changes_since(Description(was["settings"], was["files"]))
    )
    if was["devices"] != now["devices"]:
        changes.append(f"it ran on {was['devices']} devices and now has {now['devices']}")
    if changes:
        raise ValueError(
            f"This is not the job that {folder} holds: {listing(changes, most=6)}. Undo that to resume, or start "
            "anew in another --output_dir."
        )


def check(settings: Settings, args: TrainingArguments) -> dict:
    """Before the data is read, and without writing anything. Return the job's record."""
    folder, wanted = Path(args.output_dir), args.resume_from_checkpoint
    if settings.flags["output_dir"] is None and str(wanted).lower() == "true":
        raise ValueError("--resume_from_checkpoint true needs the --output_dir of the job to go on with.")
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"--output_dir {folder} is a file. Name a folder.")
    with lock(folder, _LOCK) if (folder / _LOCK).exists() else ExitStack():
        _check_contents(args)
    if _first(folder, *_WORK):
        require_outside(folder, settings.flags)
    record = vars(describe(settings)) | {"devices": max(args.world_size, args.n_gpu)}
    if found := checkpoint(args):
        if not Path(found, STATE_FILE).exists():
            raise ValueError(
                f'--resume_from_checkpoint {wanted} must be "true", or a checkpoint with its {STATE_FILE}.'
            )
        require_whole(Path(found))
    reused = {Path(found).parent} if found else set()
    for owner in reused | ({folder} if _first(folder, "checkpoint-*", f"_stages/*/{RESULTS}") else set()):
        _require_same_job(owner, record)
    return record


def unused_folder() -> str:
    """Making it is what takes it."""
    for number in count(1):
        with suppress(FileExistsError):
            Path(name := f"outputs/run-{number}").mkdir(parents=True)
            break
    return name


def claim(args: TrainingArguments, record: dict) -> ExitStack:
    """Lock the folder and leave the record there. Another job may have come since `check`."""
    with lock(folder := Path(args.output_dir), _LOCK) as held:
        _check_contents(args)
        if _first(folder, RECORD) or not _first(folder, *_WORK):  # else nothing shows whose that work is
            write_text(folder / RECORD, versioned_json(record, FORMAT_VERSION))
        return held.pop_all()
