"""Optional libraries."""

import importlib
from typing import Any


def extra(module: str, name: str) -> Any:
    """Import a module that comes with the extra `name`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"Learner: this needs {module}; pip install 'ruda[{name}]'") from error
