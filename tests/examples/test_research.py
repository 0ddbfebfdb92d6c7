"""The examples that use transforms and indexed updates learn, in short runs."""

import runpy
from pathlib import Path


def main_of(name):
    return runpy.run_path(Path(__file__).parents[2] / "examples" / f"{name}.py")["main"]


def test_one_step_from_the_weights_of_maml_fits_a_new_sine():
    before, after = main_of("maml")(600)
    assert after < before / 2


def test_private_sgd_classifies_digits():
    assert main_of("private_sgd")(60) > 0.7


def test_ppo_keeps_the_pole_up_longer():
    lives = main_of("ppo")(7)
    assert lives[-1] > 3 * lives[0]


def test_graph_attention_finds_the_communities():
    assert main_of("graph_attention")(25) > 0.85
