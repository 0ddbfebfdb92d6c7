"""`grid_sample` and `affine_grid`. tests/tensor/cases_losses.py has their small seeded cases."""

import math

import numpy as np
import pytest

import ruda
from ruda import Autocast, NumpyBackend, Tensor, nn
from tests.oracles import assert_close, check_against_torch, normal
from tests.recording import optional

torch = optional("torch")
MODES, PADDINGS = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("is_aligned", [False, True])
def test_on_pixels_between_them_on_borders_and_far_outside(backend, mode, padding, is_aligned):
    steps = np.arange(-29, 30, dtype="float32") / 8
    grid = np.stack([steps, np.roll(steps, 4)], -1)[None, None]
    options = mode, padding, is_aligned
    check_against_torch(
        torch,
        backend,
        lambda x, grid: nn.grid_sample(x, grid, *options),
        lambda x, grid: torch.nn.functional.grid_sample(x, grid, *options),
        normal(1, 2, 4, 5),
        grid,
    )


@pytest.mark.parametrize("is_aligned", [False, True])
@pytest.mark.parametrize("space", [(5,), (1, 4), (2, 3, 2), (2, 1, 2, 2)])
def test_the_identity_gives_the_input_back_in_any_number_of_axes(device, space, is_aligned):
    x, rank = Tensor(normal(1, 2, *space), device), len(space)
    grid = nn.affine_grid(Tensor(np.eye(rank, rank + 1)[None], device), x.shape, is_aligned)
    for mode in MODES:
        assert_close(nn.grid_sample(x, grid, mode, align_corners=is_aligned), x)


def test_compiled_equals_eager(backend):
    def warp(x, transform):
        x, transform = x.require_grad(), transform.require_grad()
        y = nn.grid_sample(x, nn.affine_grid(transform, (2, 3, 7, 9)), padding_mode="reflection")
        grads = (y * y).backward()
        return y.detach(), x.grad(grads), transform.grad(grads)

    inputs = Tensor(normal(2, 3, 5, 6), backend), Tensor(normal(2, 2, 3), backend)
    for result, expected in zip(ruda.compile(warp)(*inputs), warp(*inputs)):
        assert_close(result, expected)


@pytest.mark.parametrize("mode", MODES)
def test_points_that_are_not_finite(backend, mode):
    x = Tensor([[[1.0, 2.0, 3.0]]], backend)
    grid = Tensor([[[math.nan], [math.inf], [-math.inf], [1e30]]], backend)
    expected = {"zeros": [math.nan, 0, 0, 0], "border": [math.nan, 3, 1, 3]}
    for padding, values in expected.items():
        assert_close(nn.grid_sample(x, grid, mode, padding), np.float32([[values]]))
    mirrored = nn.grid_sample(x, grid, mode, "reflection").numpy().ravel()
    assert np.isnan(mirrored).tolist() == [True, True, True, False]


def test_padding_reads_no_pixel(backend):
    x = Tensor.full((1, 1, 2, 2), math.nan, backend).require_grad()
    grid = Tensor([[[5.0, 0.0], [0.0, -5.0]]], backend).require_grad()
    y = nn.grid_sample(x, grid)
    assert y.tolist() == [[[0, 0]]]
    grads = y.backward()
    assert not x.grad(grads).any() and not grid.grad(grads).any()


@pytest.mark.parametrize("sizes", [(0, 2, 3), (2, 0, 3), (2, 2, 0)])
def test_an_empty_batch_channel_or_grid(backend, sizes):
    batch, channels, points = sizes
    x = Tensor.ones((batch, channels, 2, 2), backend).require_grad()
    y = nn.grid_sample(x, nn.affine_grid(Tensor.ones((batch, 2, 3), backend), (*sizes, 1)))
    assert y.shape == (batch, channels, points, 1)
    assert_close(x.grad(y.backward()), np.zeros(x.shape, "float32"))


def test_places_are_never_rounded_to_half_precision(device):
    x, transform = np.arange(3000).reshape(1, 1, -1) % 7, np.float32([[[0.001, 0.7]]])
    grid = nn.affine_grid(Tensor(transform, device), (1, 1, 5))
    expected = nn.grid_sample(Tensor(x, device), grid)  # and integers become floats
    mixed = Autocast(device, "float16")
    narrow = Tensor(x, mixed, "float16")
    assert_close(
        nn.grid_sample(narrow, nn.affine_grid(Tensor(transform, mixed), (1, 1, 5))), expected
    )
    half = grid.astype("float16")
    expected = nn.grid_sample(Tensor(x, device), half).astype("float16")
    assert_close(nn.grid_sample(Tensor(x, device, "float16"), half), expected, 0)


def test_bad_arguments():
    def ones(*shape):
        return Tensor.ones(shape, NumpyBackend())

    x, grid = ones(2, 1, 3, 3), ones(2, 4, 4, 2)
    for arguments, message in [
        ((ones(2, 3), grid), "expected .batch, channels, .space."),
        ((ones(2, 1, 0, 3), grid), "expected .* with pixels"),
        ((x, ones(1, 4, 4, 2)), r"expected a grid of shape \(2, ..., 2\)"),
        ((x, ones(2, 4, 4, 3)), "expected a grid"),
        ((x, ones(2)), "expected a grid"),
        ((x, grid, "area"), "mode must be one of"),
        ((x, grid, "nearest", "reflect"), "padding_mode must be one of"),
        ((x, grid, "nearest", "zeros", None), "align_corners must be one of"),
    ]:
        with pytest.raises(ValueError, match=f"^grid_sample: {message}"):
            nn.grid_sample(*arguments)
    for shape, message in [
        ((4, 4), r"shape must be \(batch, channels, .space\)"),
        ((2, 1, -4, 4), "shape must be at least 0"),
        ((2, 1, 4, 4, 4), r"expected a transform of shape \(2, 3, 4\)"),
        ((3, 1, 4, 4), r"expected a transform of shape \(3, 2, 3\)"),
    ]:
        with pytest.raises(ValueError, match=f"^affine_grid: {message}"):
            nn.affine_grid(ones(2, 2, 3), shape)
