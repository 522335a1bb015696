"""Imports the libraries that a child keeps for its whole life."""

import gc
import pkgutil
from typing import Any


def import_for_good(name: str) -> Any:
    """Returns `module` or `module:attribute`, and keeps the garbage collector away from all that it imported.

    Collections would take a tenth of the time of `import torch`, and later walk its objects in the middle of a step.
    """
    gc.disable()
    try:
        return pkgutil.resolve_name(name)
    finally:
        gc.freeze()
        gc.enable()
