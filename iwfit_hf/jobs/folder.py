"""A job's output folder: who may use it, and the record of the job that may be resumed from it."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from transformers import TrainingArguments

from ..checkpoints import STATE_FILE, check_checkpoint_files, last_complete_checkpoint
from ..history.storage import PRIVATE_FOLDER, history_path
from ..hub.upload import hide_private_files
from ..utils.files import read_versioned, versioned_json, write_text
from ..utils.messages import InputError, listing, say
from .flags import Flags, JobSettings
from .migrations import earlier_defaults, migrate_job_record
from .settings import AUTO, Settings, default_flags

FORMAT_VERSION = 3
RESULTS = "all_results.json"  # written last: a job or a stage is finished if and only if its folder has it
RECORD = f"{PRIVATE_FOLDER}/job.json"
_LOCK = f"{PRIVATE_FOLDER}/job.lock"
_TRAINING_FILES = ("checkpoint-*", "_stages/*/*")
_MODEL_FILES = ("config.json", "adapter_config.json", "*.safetensors", "pytorch_model*.bin", *_TRAINING_FILES)
_OTHER_FILES = ("README.md", RESULTS, "tokenizer.json", "*.py", f"{PRIVATE_FOLDER}/loss_history.*")
# The flags that change no result. `finetuning` has its effect through other flags.
_NO_EFFECT = re.compile(
    r"output_dir|resume_from_checkpoint|disable_tqdm|report_to|run_name|use_cpu|finetuning|local_rank|ddp_timeout|"
    r"push_to_hub|hub_.*|log_.*|logging_.*|save_(strategy|steps|total_limit)|enable_jit_checkpoint|"
    r"dataloader_(pin_memory|num_workers)|per_device_eval_batch_size"
)
_PATHS = ("source", "target", "validation_file", "test_file", "general", "model_name_or_path", "word_vectors")


# What decides a job's result. A resume is checked against it, and a compared run is named by it.


def file_digests(path: Path, pattern: str) -> dict[str, str]:
    """Return the SHA-256 of each file, by its name within the folder. If `path` is itself a file, its name is "."."""
    digests = {}
    files = sorted(path.glob(pattern)) if path.is_dir() else [path]
    for file in files:
        name = file.relative_to(path)
        if file.is_file() and not any(part.startswith((".", "~", "_iwfit")) for part in name.parts):
            try:
                with file.open("rb") as stream:
                    digests[name.as_posix()] = hashlib.file_digest(stream, "sha256").hexdigest()
            except PermissionError:
                raise InputError(f"{file} may not be read. Check its permissions.") from None
    return digests


def content_digest(digests: dict[str, str]) -> str:
    """Combine `file_digests` into one short digest."""
    content = b"".join(name.encode() + bytes.fromhex(digest) for name, digest in digests.items())
    return hashlib.sha256(content).hexdigest()[:12]


def _show(value: Any) -> str:
    return "its default" if value is None else json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class Description:
    """The flags that have an effect on a job's result, and the content of the files that they name."""

    settings: dict[str, Any]  # a path is replaced by "NAME (DIGEST)", so that a file may move
    files: dict[str, dict[str, str]]  # the `file_digests` behind each flag that names a file or a folder

    def without_defaults(self, job_class: type[JobSettings]) -> dict[str, Any]:
        """Return the settings that differ from their dataclasses' defaults, so that a new flag changes nothing."""
        defaults = default_flags(job_class)
        return {name: value for name, value in self.settings.items() if value not in (None, defaults.get(name))}

    def changes_since(self, earlier: "Description", job_class: type[JobSettings]) -> Iterator[str]:
        """Yield each difference in words. A flag that either side lacks, as after an upgrade, has its default."""
        old = earlier.without_defaults(job_class)
        new = self.without_defaults(job_class)
        for name in sorted(old.keys() | new.keys()):
            if name in self.files and name in earlier.files:
                for file in sorted({file for file, _ in self.files[name].items() ^ earlier.files[name].items()}):
                    shown = new[name].rpartition(" (")[0] if file == "." else file
                    yield f"the file {shown} of --{name} differs"
            elif new.get(name) not in (old.get(name), AUTO) and not _NO_EFFECT.fullmatch(name):
                yield f"--{name} was {_show(old.get(name))} and is now {_show(new.get(name))}"


def describe(settings: Settings, digests: Callable[[Path, str], dict[str, str]] = file_digests) -> Description:
    """Describe a job. `digests` may be a cached `file_digests`."""
    files = {}
    flags = {name: value for name, value in sorted(settings.flags.items()) if not _NO_EFFECT.fullmatch(name)}
    for name in filter(flags.get, _PATHS):
        path = Path(flags[name]).expanduser().resolve()
        is_model = name == "model_name_or_path" or (name == "general" and (path / "config.json").exists())
        if path.exists() and not (is_model and flags[name] in ("lstm", "cnn", AUTO)):
            files[name] = digests(path, "*" if is_model else "**/*")
            flags[name] = f"{path.name} ({content_digest(files[name])})"
    if flags.get("weights_from"):
        run = Path(flags["weights_from"]).expanduser()
        if history_path(run).exists():
            flags["weights_from"] = f"{run.resolve().name} ({content_digest(digests(history_path(run), '*'))})"
    if flags.get("corrections"):
        tables = [Path(name).expanduser() for name in flags["corrections"]]
        flags["corrections"] = [f"{table.name} ({content_digest(digests(table, '*'))})" for table in tables]
    return Description(flags, files)


# The folder


def lock(folder: Path, name: str) -> ExitStack:
    """Take the lock file `name` in the folder, until the returned stack is closed or the process ends.

    Within one process the lock is shared, so that a notebook can try again.
    """
    held = ExitStack()
    try:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        held.enter_context(FileLock((folder / name).resolve(), blocking=False, thread_local=False, is_singleton=True))
    except Timeout:
        raise InputError(
            f"Another job is using {folder}. Wait for it to end, or choose another --output_dir."
        ) from None
    except OSError as error:
        raise InputError(f"{folder} cannot be written to ({error}). Choose another --output_dir.") from error
    return held


def is_finished(folder: str | Path) -> bool:
    return Path(folder, RESULTS).exists()


def _means_latest(resume_from_checkpoint: str | bool | None) -> bool:
    return str(resume_from_checkpoint).lower() == "true"


def requested_checkpoint(args: TrainingArguments) -> str | None:
    if _means_latest(args.resume_from_checkpoint):
        return last_complete_checkpoint(args.output_dir)
    return args.resume_from_checkpoint


def latest_saved(args: TrainingArguments, stage: str) -> str | Path | None:
    """Return the checkpoint that is to be resumed, or else that stage's folder if it is finished."""
    folder = Path(args.output_dir, "_stages", stage)
    return requested_checkpoint(args) or (folder if is_finished(folder) else None)


def _find(folder: Path, *patterns: str) -> Path | None:
    """Return the first path in the folder that matches any of the patterns."""
    return next((path.relative_to(folder) for pattern in patterns for path in folder.glob(pattern)), None)


def _refuse_overwriting(args: TrainingArguments) -> None:
    folder = Path(args.output_dir)
    resuming = bool(args.resume_from_checkpoint)
    # An unfinished job has a config in its folder too: while it pushes, and just before it ends.
    has_saved_model = _find(folder, "config.json") and not _find(folder, RECORD, "checkpoint-*")
    if resuming and (is_finished(folder) or has_saved_model):
        raise InputError(
            f"--output_dir {folder} already holds a finished model, so there is nothing to resume. To train it "
            "further, pass it as --model_name_or_path with another --output_dir."
        )
    model_file = _find(folder, *_MODEL_FILES)
    if model_file and not resuming:
        raise InputError(
            f"--output_dir {folder} already holds a model ({model_file}). Choose another folder, or go on with an "
            "interrupted run by --resume_from_checkpoint true."
        )
    other_file = _find(folder, *_OTHER_FILES)
    if other_file and not (resuming and _find(folder, RECORD, *_TRAINING_FILES)):
        raise InputError(
            f"--output_dir {folder} holds {other_file}, which could be overwritten. Choose another folder."
        )


def require_outside(folder: Path, flags: Flags) -> None:
    """Refuse an output folder that lies within a folder of data."""
    for data in filter(None, map(flags.get, ("source", "target", "general"))):
        if folder.resolve().is_relative_to(Path(data).expanduser().resolve()):
            raise InputError(f"--output_dir {folder} is inside {data}, and would be read as data. Move it elsewhere.")


def _is_resumable(folder: Path) -> bool:
    return bool(_find(folder, "checkpoint-*", f"_stages/*/{RESULTS}"))


def _read_record(folder: Path, command: str) -> dict:
    return migrate_job_record(read_versioned(folder / RECORD, FORMAT_VERSION), command)


def stored_defaults(given: Flags, command: str) -> Flags:
    """On a resume, return the values that the job had for the flags that its user did not pass."""
    resume = given.get("resume_from_checkpoint")
    if not resume:
        return {}
    folder = given.get("output_dir") if _means_latest(resume) else Path(resume).parent
    if not folder or not _is_resumable(Path(folder)):
        return {}
    if not Path(folder, RECORD).exists():
        return earlier_defaults(1, given, command)
    record = _read_record(Path(folder), command)
    passed = {*record["given"], *record["files"]}
    return {name: value for name, value in record["settings"].items() if name not in passed}


def _require_same_job(folder: Path, description: Description, devices: int, settings: Settings) -> None:
    if not (folder / RECORD).exists():
        say(f"{folder} has no record of its flags and files, so only its labels are checked.")
        return
    stored = _read_record(folder, settings.job.command)
    changes = list(description.changes_since(Description(stored["settings"], stored["files"]), type(settings.job)))
    if stored["devices"] != devices:
        changes.append(f"it ran on {stored['devices']} devices and now has {devices}")
    if changes:
        raise InputError(
            f"This is not the job that {folder} holds: {listing(changes, max_items=6)}. Undo that to resume, or start "
            "anew in another --output_dir."
        )


def check(settings: Settings, args: TrainingArguments) -> dict:
    """Check that the job may use its folder, without writing anything. Return the job's record, for `write_record`."""
    folder = Path(args.output_dir)
    resume = args.resume_from_checkpoint
    if "output_dir" not in settings.given and _means_latest(resume):
        raise InputError("--resume_from_checkpoint true needs the --output_dir of the job to go on with.")
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--output_dir {folder} is a file. Name a folder.")
    if (folder / _LOCK).exists():
        lock(folder, _LOCK).close()  # raises if another job has it
    _refuse_overwriting(args)
    if _find(folder, *_TRAINING_FILES):
        require_outside(folder, settings.flags)

    resumed_folders = {folder} if _is_resumable(folder) else set()
    checkpoint = requested_checkpoint(args)
    if checkpoint:
        if not Path(checkpoint, STATE_FILE).exists():
            raise InputError(
                f'--resume_from_checkpoint {resume} must be "true", or a checkpoint with its {STATE_FILE}.'
            )
        check_checkpoint_files(Path(checkpoint))
        resumed_folders.add(Path(checkpoint).parent)
    description = describe(settings)
    devices = max(args.world_size, args.n_gpu)
    for resumed in resumed_folders:
        _require_same_job(resumed, description, devices, settings)
    return vars(description) | {"given": sorted(settings.given), "devices": devices}


def reserve_default_folder() -> str:
    """Create the first free outputs/run-N. Creating it is atomic, so two jobs never get the same."""
    number = 1
    while True:
        try:
            Path(f"outputs/run-{number}").mkdir(parents=True)
            return f"outputs/run-{number}"
        except FileExistsError:
            number += 1
        except OSError as error:
            raise InputError(f"No folder can be made in outputs/ ({error}). Pass --output_dir.") from error


def claim(args: TrainingArguments, revisions: dict[str, str]) -> ExitStack:
    """Lock the folder, and return the lock. `revisions` has the commit of each data set that came from the Hub."""
    folder = Path(args.output_dir)
    with lock(folder, _LOCK) as held:
        _refuse_overwriting(args)  # another job may have come since `check`
        if _is_resumable(folder) and (folder / RECORD).exists():
            for name, revision in read_versioned(folder / RECORD, FORMAT_VERSION).get("revisions", {}).items():
                if revisions.get(name) != revision:
                    raise InputError(
                        f"--{name} has changed on the Hub since {revision}. Start anew in another --output_dir."
                    )
        hide_private_files(folder)
        return held.pop_all()


def write_record(args: TrainingArguments, record: dict, settings: Settings) -> None:
    """Write the record that `check` made, with the defaults that `settings` has gained since."""
    folder = Path(args.output_dir)
    passed = {*settings.given, *record["files"]}
    chosen = {name: settings.flags[name] for name in record["settings"] if name not in passed}
    # Checkpoints without a record may have been made with other flags, so they get none.
    if _find(folder, RECORD) or not _find(folder, *_TRAINING_FILES):
        write_text(folder / RECORD, versioned_json(record | {"settings": record["settings"] | chosen}, FORMAT_VERSION))
