"""Each name that docs/burn-names.md gives for ruda exists."""

import functools
import re
from pathlib import Path

import numpy as np

import ruda

PAGE = Path(__file__).parents[1] / "docs" / "burn-names.md"
ROOTS = {"x": ruda.Tensor, "Tensor": ruda.Tensor, "xp": ruda.array_api, "np": np}
ROOTS |= {"ruda": ruda, "nn": ruda.nn}


def test_the_names_in_rudas_column_exist():
    rows = [line for line in PAGE.read_text().splitlines() if line.startswith("| `")]
    code = " ".join(x for row in rows for x in re.findall("`(.*?)`", row.split(" | ", 1)[1]))
    names = set(re.findall(r"(?<![\w.])[A-Za-z_]\w*(?:\.\w+)+", code))
    assert len(names) > 100

    def exists(name):
        root, *path = name.split(".")
        return functools.reduce(lambda x, part: getattr(x, part, None), path, ROOTS.get(root))

    assert sorted(name for name in names if exists(name) is None) == []
