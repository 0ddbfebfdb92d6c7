"""The functions of `ruda.linalg`.

Matrices are well conditioned, and their values lie well apart. Vectors are used in a way that does
not depend on their signs.
"""

import math

import numpy as np

import ruda
from ruda import linalg
from tests.oracles import normal
from tests.tensor.drawing import TABLE, Call, broadcastable, case, shape_of


def _size(draw):
    return draw.pick(0, 1, 2, 2, 3, 3, 4, 4)


def _batch(draw):
    return shape_of(draw, 0, 0, 1) if draw.flag() else draw.integers(1, 2, draw.integer(0, 2))


def _orthogonal(*shape, seed):
    q, r = np.linalg.qr(normal(*shape, dtype="float64", seed=seed))
    return q * np.sign(np.diagonal(r, 0, -2, -1))[..., None, :]  # which makes it unique


def with_values(batch, height, width, values=None, is_symmetric=False):
    """Matrices with these singular values, or by default 0.6, 1 and so on."""
    size = min(height, width)
    values = 0.6 + 0.4 * np.arange(size) if values is None else np.asarray(values)
    u = _orthogonal(*batch, height, size, seed=1)
    v = u if is_symmetric else _orthogonal(*batch, width, size, seed=2)
    return (u * values) @ v.mT


def _square(draw, is_symmetric=False):
    size = _size(draw)
    return with_values(_batch(draw), size, size, None, is_symmetric).astype("float32")


def _any_shape(draw):
    return with_values(_batch(draw), _size(draw), _size(draw)).astype("float32")


def _with_independent_columns(draw):
    """QR and LU divide by what the leading square of a wide matrix has on its diagonal."""
    batch, height, width = _batch(draw), _size(draw), _size(draw)
    first = with_values(batch, height, min(height, width))
    rest = normal(*batch, height, width - first.shape[-1])
    return np.concatenate([first, rest], -1).astype("float32")


def _alike(function, draw_arrays):
    """For a `function(library, *tensors)` that is spelled alike. Several results are joined."""

    def drawn(draw):
        arrays = draw_arrays(draw)
        return Call(
            lambda *xs: _joined(ruda.concat, function(linalg, *xs)),
            lambda t, *xs: _joined(t.cat, function(t.linalg, *xs)),
            arrays if isinstance(arrays, list) else [arrays],
        )

    return drawn


def _joined(concat, results):
    return concat([y.flatten() for y in results]) if isinstance(results, tuple) else results


def _t(x):
    return x.swapaxes(-1, -2)


def _symmetric(x):
    return (x + _t(x)) / 2


def _eigh(library, x):
    values, vectors = library.eigh(_symmetric(x))
    return values, vectors[..., :, None, :] * vectors[..., None, :, :]


def _svd(library, x, full_matrices):
    u, s, vh = library.svd(x, full_matrices=full_matrices)
    size = s.shape[-1]
    pairs = u[..., :, None, :size] * _t(vh)[..., None, :, :size]
    return s, pairs, u[..., size:] @ _t(u[..., size:]), _t(vh[..., size:, :]) @ vh[..., size:, :]


def _system(draw):
    (first, second), size = broadcastable(draw, 2), _size(draw)
    b = normal(*second, size, draw.integer(0, 3)) if draw.integer(0, 3) else normal(size)
    return with_values(first, size, size).astype("float32"), b


def _as_columns(solver):
    """PyTorch's solvers take no vector, or take some matrices for a batch of vectors."""

    def theirs(t, a, b):
        columns = b[:, None] if b.ndim == 1 else b
        batch = t.broadcast_shapes(a.shape[:-2], columns.shape[:-2])
        x = solver(t, a.expand(*batch, -1, -1), columns.expand(*batch, -1, -1))
        return x[..., 0] if b.ndim == 1 else x

    return theirs


def _triangular_system(draw):
    a, b = _system(draw)
    return [a * np.float32(0.3) + np.eye(a.shape[-1], dtype="float32"), b]


@case
def solve(draw):
    return Call(linalg.solve, _as_columns(lambda t, a, b: t.linalg.solve(a, b)), [*_system(draw)])


@case
def solve_triangular(draw):
    upper, unit = draw.flag(), draw.flag()
    return Call(
        lambda a, b: linalg.solve_triangular(a, b, upper=upper, unit_diagonal=unit),
        _as_columns(
            lambda t, a, b: t.linalg.solve_triangular(a, b, upper=upper, unitriangular=unit)
        ),
        _triangular_system(draw),
    )


@case
def cholesky_solve(draw):
    upper = draw.flag()
    return Call(
        lambda a, b: linalg.cholesky_solve(a, b, upper=upper),
        _as_columns(lambda t, a, b: t.cholesky_solve(b, a.triu() if upper else a.tril(), upper)),
        _triangular_system(draw),
    )


@case
def cholesky(draw):
    upper = draw.flag()
    return _alike(lambda la, x: la.cholesky(x, upper=upper), lambda _: _square(draw, True))(draw)


@case
def matrix_power(draw):
    n = draw.integer(-3, 5)
    ours, theirs, arrays = _alike(lambda la, x: la.matrix_power(x, n), _square)(draw)
    return Call(ours, theirs, [x / np.float32(1.5 if n > 0 else 0.7) for x in arrays])


@case
def matrix_norm(draw):
    order = draw.pick("fro", "nuc", 1, 2, math.inf, -1, -2, -math.inf)
    x = with_values(_batch(draw), *draw.integers(1, 4, 2)).astype("float32")
    how = {"ord": order}, draw.flag()
    return Call(
        lambda x: linalg.matrix_norm(x, **how[0], keepdims=how[1]),
        lambda t, x: t.linalg.matrix_norm(x, **how[0], keepdim=how[1]),
        [x],
    )


@case
def vector_norm(draw):
    order = draw.pick(0, 1, 2, 3, 0.5, 1.5, -1, -2.5, math.inf, -math.inf)
    shape, keep = shape_of(draw, 1, 1, 3), draw.flag()
    axis = draw.pick(None, -1, 0, tuple(range(len(shape))))
    x = normal(*shape)
    return Call(
        lambda x: linalg.vector_norm(x, axis=axis, keepdims=keep, ord=order) / math.prod(shape),
        lambda t, x: t.linalg.vector_norm(x, order, axis, keep) / math.prod(shape),
        [x + np.sign(x) / 2],
    )


@case
def vector_normalize(draw):
    x, order = normal(*shape_of(draw, 1, 1, 3)), draw.pick(1, 2, 3, math.inf)
    axis = draw.integer(-x.ndim, x.ndim - 1)
    return Call(
        lambda x: linalg.vector_normalize(x, axis=axis, ord=order),
        lambda t, x: t.nn.functional.normalize(x, order, axis),
        [x + np.sign(x) / 2],
    )


def _vectors(ours, theirs, sizes):
    def drawn(draw):
        batches, size = broadcastable(draw, 2), draw.pick(*sizes)
        after = draw.integer(0, min(map(len, batches)))
        shapes = [(*x[: len(x) - after], size, *x[len(x) - after :]) for x in batches]
        return Call(
            lambda a, b: ours(a, b, axis=-1 - after),
            lambda t, a, b: theirs(t, *t.broadcast_tensors(a, b), -1 - after),
            [normal(*shape, seed=at) for at, shape in enumerate(shapes)],
        )

    return drawn


@case
def outer_and_matvec(draw):
    (first, second), height, width = broadcastable(draw, 2), _size(draw), _size(draw)
    return Call(
        lambda a, b: linalg.matvec(linalg.matrix_transpose(linalg.outer(a, b)), a),
        lambda t, a, b: b * (a * a).sum(-1, True),
        [normal(*first, height), normal(*second, width, seed=1)],
    )


@case
def tensordot(draw):
    shared, a_own, b_own = (shape_of(draw, 0, 0, 2) for _ in range(3))
    a, b, axes = normal(*a_own, *shared), normal(*shared, *b_own, seed=1), len(shared)
    pairs = list(range(len(a_own), a.ndim)), list(range(len(shared)))
    if draw.flag():
        a, axes = a.T, ([-1 - axis for axis in pairs[0]], pairs[1])
        pairs = axes
    return Call(
        lambda a, b: linalg.tensordot(a, b, axes=axes),
        lambda t, a, b: t.tensordot(a, b, pairs),
        [a, b],
    )


@case
def diagonal_and_trace(draw):
    offset = draw.integer(-3, 3)

    def theirs(t, x):
        values = t.linalg.diagonal(x, offset=offset)
        return values + values.sum(-1, True)

    return Call(
        lambda x: linalg.diagonal(x, offset=offset) + linalg.trace(x, offset=offset)[..., None],
        theirs,
        [normal(*_batch(draw), _size(draw), _size(draw))],
    )


TABLE |= {
    "inv": _alike(lambda la, x: la.inv(x), _square),
    "det": _alike(lambda la, x: la.det(x), _square),
    "slogdet": _alike(lambda la, x: la.slogdet(x), _square),
    "qr": _alike(lambda la, x: la.qr(x), _with_independent_columns),
    "lu": _alike(lambda la, x: la.lu(x), _with_independent_columns),
    "eigh": _alike(_eigh, lambda draw: _square(draw, True)),
    "eigvalsh": _alike(lambda la, x: la.eigvalsh(x), lambda draw: _square(draw, True)),
    "svd": _alike(lambda la, x: _svd(la, x, False), _any_shape),
    "svdvals": _alike(lambda la, x: la.svdvals(x), _any_shape),
    "pinv": _alike(lambda la, x: la.pinv(x), _any_shape),
    "matrix_rank": _alike(lambda la, x: la.matrix_rank(x, rtol=0.5), _any_shape),
    "vecdot": _vectors(linalg.vecdot, lambda t, a, b, at: (a * b).sum(at), (0, 1, 4)),
    "cross": _vectors(linalg.cross, lambda t, a, b, at: t.linalg.cross(a, b, dim=at), (3,)),
    "cosine_similarity": _vectors(
        linalg.cosine_similarity, lambda t, a, b, at: t.cosine_similarity(a, b, at), (3, 4)
    ),
}
