"""`compile(check=True)`: compares each replay with running the function's ops one by one."""

from typing import Any

import numpy as np

from ..tensor import Tensor, dtypes
from ..tensor.tracing import CaptureError
from .script import Segment

# Fused kernels add in another order. Errors are relative to the norm of the eager result.
_TOLERANCES = {2: 3e-2, 4: 1e-3, 8: 1e-9}


def checked(segment: Segment, plan: Any, anchor: Tensor) -> Any:
    def run(*arguments: Any) -> Any:
        results = plan(*arguments)
        ops = {result: call.op for call in segment.ops for result in call.results}
        for name, got, wanted in zip(segment.outputs, results, segment(anchor, *arguments)):
            if not _agree(got, wanted):
                raise CaptureError(
                    f"check: {ops[name]} gives\n{got}\nin the plan, but eagerly\n{wanted}"
                )
        return results

    return run


def _agree(got: Tensor, wanted: Tensor) -> bool:
    if not dtypes.is_float(wanted.dtype):
        return np.array_equal(got.numpy(), wanted.numpy())
    a, b = (tensor.numpy().astype(np.float64) for tensor in (got, wanted))
    finite, tolerance = np.isfinite(b), _TOLERANCES[wanted.dtype.itemsize]
    # The floor is for results that are pure rounding, such as the gradient of a bias before a norm.
    allowed = tolerance * (np.linalg.norm(b[finite]) + 1e-2 * b.size**0.5)
    is_close = np.linalg.norm(a[finite] - b[finite]) <= allowed
    return bool(is_close) and np.array_equal(a[~finite], b[~finite], equal_nan=True)
