"""The examples of `ruda.linalg` and `ruda.signal` learn, at a small size."""

import re

import pytest

from tests.examples.test_examples import example, run  # noqa: F401


def number_after(words, output):
    return [float(x) for x in re.findall(rf"{words} (-?\d+\.\d+)", output)]


def test_the_gaussian_process_finds_the_noise_and_the_curve(run, make_backend):  # noqa: F811
    output = run("gaussian_process", "--samples", 40, "--steps", 50, backend=make_backend)
    first, *_, last = number_after("loss", output)
    assert last < first - 1
    assert 0.07 < number_after("noise", output)[0] < 0.13
    assert number_after("mean error", output)[0] < 0.08


@pytest.mark.slow
def test_the_fourier_operator_carries_over_to_a_finer_grid(run, make_backend):  # noqa: F811
    output = run(
        "fourier_operator", "--size", 8, "--layers", 1, "--steps", 80, backend=make_backend
    )
    coarse, fine = number_after("relative error", output)
    assert coarse < 0.1 and fine < 0.1
