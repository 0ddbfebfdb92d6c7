"""The cases of `ruda.functions`."""

import numpy as np

import ruda
import ruda.functions.updates
from tests.oracles import normal
from tests.tensor.drawing import TABLE, Call, case, shape_of


def _update(name, reduce):
    def drawn(draw):
        shape, count = (draw.integer(1, 4), *shape_of(draw, max_dims=2)), draw.integer(0, 6)
        rows = np.array(draw.integers(0, shape[0] - 1, count), "int64")

        def theirs(t, x, rows, values):
            if reduce is not None:
                at = rows.reshape(-1, *[1] * (x.ndim - 1)).expand(values.shape)
                return x.scatter_reduce(0, at, values, reduce)
            x = x.clone()
            for row, value in zip(rows, values):
                x[row] = value
            return x

        arrays = [normal(*shape), rows, normal(count, *shape[1:], seed=1)]
        return Call(lambda x, rows, values: getattr(x.at[rows], name)(values), theirs, arrays)

    return drawn


_REDUCTIONS = {"set": None, "add": "sum", "multiply": "prod", "min": "amin", "max": "amax"}
TABLE |= {f"at {name}": _update(name, reduce) for name, reduce in _REDUCTIONS.items()}


@case
def at_a_slice_and_a_mask(draw):
    x = normal(draw.integer(1, 5), draw.integer(1, 4))

    def ours(x, row, factor):
        return x.at[1::2].set(row).at[x > 0].multiply(factor)

    def theirs(t, x, row, factor):
        changed = x.clone()
        changed[1::2] = row
        return t.where(x > 0, changed * factor, changed)

    return Call(ours, theirs, [x, normal(x.shape[1], seed=1), normal(seed=2)])


@case
def one_hot(draw):
    indices = np.asarray(np.abs(normal(*shape_of(draw)) * 9).astype("int64") % 5)
    return Call(
        lambda x: ruda.one_hot(x, 5),
        lambda t, x: t.nn.functional.one_hot(x, 5).float(),
        [indices],
    )
