"""Wording and output shared by errors, warnings and commands."""

import difflib
import io
import os
import re
import shlex
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import TracebackType


class InputError(ValueError):
    """A mistake in the user's data, flags or arguments. Its message names the cause and the remedy.

    The commands print this message without a traceback.

    Example:
        ```python
        try:
            data = load_text_dataset("reviews.csv", label_column="stras")
        except InputError as error:
            print(error)  # --label_column "stras" is not in reviews.csv. Did you mean "stars"? ...
        ```
    """


def suggestion(wrong: object, choices: Iterable[object]) -> str:
    """Return ' Did you mean ...?' if one of the choices is close, and else an empty string."""
    close = difflib.get_close_matches(str(wrong), [str(choice) for choice in choices], n=1)
    return f' Did you mean "{close[0]}"?' if close else ""


def listing(names: Iterable[object], max_items: int = 20) -> str:
    """Join the first `max_items` names with commas, and count the rest."""
    texts = [str(name) for name in names]
    joined = ", ".join(texts[:max_items])
    return f"{joined} and {len(texts) - max_items:,} more" if len(texts) > max_items else joined


def counted(number: float, noun: str) -> str:
    """Return "1 epoch" or "2 epochs"."""
    return f"{number:g} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    """Format a time in seconds, minutes or hours."""
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def printable(text: str) -> str:
    """Escape control characters, so that a label or a file name cannot send commands to the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def warn(message: str) -> None:
    warnings.warn(printable(message), UserWarning, stacklevel=2)


def plain_console() -> None:
    """Print warnings without their source file and line, and escape what the console's encoding lacks."""
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def quoted(argument: object) -> str:
    """Quote an argument of a command that the user may paste into their shell."""
    if os.name == "nt":
        return f'"{argument}"' if re.search(r"[^\w./\\:-]", str(argument)) else str(argument)
    return shlex.quote(str(argument))


def refuse_newer_format(path: os.PathLike, version: int, supported: int) -> None:
    if version > supported:
        raise InputError(f"{path} has format version {version}; this code reads up to {supported}. Upgrade it.")


def say(message: str) -> None:
    """Print a message from the main process only."""
    if os.environ.get("RANK", "0") == "0":
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        print(printable(message).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def is_user_error(error: BaseException) -> bool:
    """Return whether the user can mend the error from its message alone. Any other error is a bug."""
    if isinstance(error, OSError):
        # One without an errno has a message written for users: by this package, transformers or the Hub client.
        return error.filename is not None or error.errno is None
    return isinstance(error, InputError)


def _needs_traceback(error: BaseException) -> bool:
    return not is_user_error(error) or bool(os.environ.get("IWFIT_TRACEBACK"))


@contextmanager
def plain_errors() -> Iterator[None]:
    """Exit with the message alone on a user's error. A bug keeps its traceback."""
    try:
        yield
    except Exception as error:
        if _needs_traceback(error):
            raise
        raise SystemExit(printable(f"error: {error}")) from None


def plain_uncaught_errors() -> None:
    """Do as `plain_errors` for the rest of a script."""
    print_traceback = sys.excepthook

    def print_error(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if _needs_traceback(error):
            print_traceback(kind, error, traceback)
        else:
            print(printable(f"error: {error}"), file=sys.stderr)

    sys.excepthook = print_error
