"""Optional libraries."""

import importlib
from typing import Any


def extra(module: str) -> Any:
    """Import a module that comes with the extra `train`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"Learner: this needs {module}; pip install 'ruda[train]'") from error
