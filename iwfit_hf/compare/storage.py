"""A comparison's files, which are versioned JSON. Nothing else in `compare` knows what earlier releases stored."""

import base64
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ..jobs.defaults import transfer_settings, uses_recipe
from ..jobs.flags import Flags, RunSettings
from ..jobs.folder import describe
from ..jobs.migrations import ADDED_BY_VERSION_3, IN_NAMES_OF_VERSION_1, earlier_defaults
from ..jobs.settings import Settings
from ..utils.files import read_versioned, versioned_json, write_text
from ..utils.messages import InputError, say

FORMAT_VERSION = 3
PLAN = "plan.json"
JsonObject = dict[str, Any]  # the content of a plan, a run or a summary, or a part of it


def write(path: Path, content: JsonObject) -> None:
    write_text(path, versioned_json(content, FORMAT_VERSION))


def read(path: Path) -> JsonObject:
    return read_versioned(path, FORMAT_VERSION)


def run_path(folder: Path, name: str) -> Path:
    return folder / "runs" / f"{name}.json"


def read_run(path: Path) -> JsonObject:
    """Read a run's results. What its release did not record is empty, or None."""
    run: JsonObject = {"subgroups": [], "same_cluster": []} | read(path)
    return run | {epoch: {"test_macro_f1": None} | run[epoch] for epoch in ("best", "last")}


class Release:
    """The release that began a folder. The folder keeps its defaults, so that the runs keep their names."""

    def __init__(self, folder: Path) -> None:
        self._plan_path = folder / PLAN
        self._version = FORMAT_VERSION
        if self._plan_path.exists():
            self._version = read(self._plan_path).get("defaults_version", 1)
        if self._version < FORMAT_VERSION:
            say(f"{folder} was begun by an earlier release, and keeps its defaults. A new --output_dir has today's.")

    def write_plan(self, layout: JsonObject) -> None:
        write(self._plan_path, {"defaults_version": self._version} | layout)

    def settings(self, flags: Flags) -> Settings:
        """Complete a run's flags with this release's defaults."""
        if self._version >= 3:
            given = {name: value for name, value in flags.items() if value is not None}
            return transfer_settings(given, {}, RunSettings).with_flags(folds=0)
        # A `source` of None chose the LSTM, and no default depended on the data.
        settings = transfer_settings(flags, earlier_defaults(self._version, flags), RunSettings)
        return settings.with_flags(**settings.flags)

    def with_rule(self, settings: Settings, rule: str) -> Settings:
        if self._version < 3 and rule == "noise_robust" and "keep_class_shares" not in settings.given:
            settings = settings.with_flags(keep_class_shares=None)  # Unlike the other rules, it always kept them.
        return settings.with_flags(rule=rule)

    def require_comparable(self, name: str, settings: Settings) -> None:
        """Refuse a new seed for a method that worked otherwise in the release that ran its other seeds."""
        weighting = settings.weighting
        may_use_trust = weighting.rule == "noise_robust" and settings.flags["fit_head_first"]
        if self._version < 3 and (weighting.group_column or weighting.weights_from or may_use_trust):
            seeds = (self._plan_path.parent / "runs").glob(re.sub(r"-seed\d+-", "-seed*-", name) + ".json")
            if any("same_cluster" not in read(path) for path in seeds):
                raise InputError(
                    f"{name} would be weighted otherwise than its finished seeds, which an earlier release ran. Ask "
                    "for those seeds only, or start again in another --output_dir."
                )

    def naming_flags(self, settings: Settings, digests: Callable[[Path, str], dict[str, str]]) -> Flags:
        """Return what a run's name is made from: the flags that affect its result and differ from their defaults."""
        description = describe(settings, digests)
        if self._version == 1:
            description.settings.update({name: settings.flags.get(name) for name in IN_NAMES_OF_VERSION_1})
        switches = ("calibrate", "drop_overlap")  # which a name has if they are on, since version 1 lacked them
        flags = {
            name: value for name, value in description.without_defaults(RunSettings).items() if name not in switches
        }
        flags |= {name: True for name in switches if settings.flags[name]}
        if self._version < 3:
            return {name: value for name, value in flags.items() if (name, value) not in ADDED_BY_VERSION_3.items()}
        if uses_recipe(settings):  # It replaces a default once the data is read, but not that same value if passed.
            flags |= {
                name: ["passed", value] for name, value in description.settings.items() if name in settings.given
            }
        return flags | {"defaults_version": self._version}


def pack(mask: np.ndarray) -> str:
    """Encode a boolean array as base64, with one bit a row."""
    return base64.b64encode(np.packbits(mask).tobytes()).decode()


def unpack(text: str, rows: int) -> np.ndarray:
    return np.unpackbits(np.frombuffer(base64.b64decode(text), np.uint8), count=rows).astype(bool)
