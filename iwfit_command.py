"""The console script `iwfit`.

Importing any module of `iwfit_hf` first runs its `__init__.py`, which takes seconds, since it imports the models to
register them with transformers. A command imports what it needs itself, so this sets up the package without it.
"""

import gc
import sys
from importlib.util import find_spec, module_from_spec


def main() -> None:
    spec = find_spec("iwfit_hf")
    assert spec is not None
    sys.modules.setdefault("iwfit_hf", module_from_spec(spec))
    from iwfit_hf import cli

    gc.set_threshold(20_000)  # At Python's 700, the garbage collector takes a quarter of the imports' time.
    try:
        cli.main()
    finally:
        gc.freeze()  # or it would go through all objects again on exit
