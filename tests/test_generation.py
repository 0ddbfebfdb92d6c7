import collections

import numpy as np
import pytest

import ruda
from ruda import Module, Param, Tensor, nn
from tests.nn.helpers import scrambled

PROMPTS = [[1, 2, 3, 4, 5], [6], [7, 7, 0]]


class Model(Module):
    """With learned positions and rotary ones, and dropout that generation must switch off."""

    def __init__(self, backend, longest=12):
        self.tokens = nn.Embedding(9, 8, backend=backend)
        self.places = nn.Embedding(longest, 8, backend=backend)
        self.head = nn.Linear(8, 9, backend=backend)
        rotary = nn.RotaryEncoding(4)
        self.body = nn.TransformerEncoder(8, 8, 2, 1, 0.5, True, rotary=rotary, backend=backend)

    def forward(self, ids):
        x = self.tokens(ids) + self.places(Tensor.arange(ids.shape[1], ids.backend))
        return self.head(self.body(x, causal=True).sin())

    def new_cache(self, batch, capacity):
        return self.body.new_cache(batch, capacity)

    def forward_cached(self, ids, cache, *, positions, padding_mask):
        x = self.tokens(ids) + self.places(positions)
        x, cache = self.body.forward_cached(
            x, cache, positions=positions, padding_mask=padding_mask
        )
        return self.head(x.sin()), cache


class Table(Module):
    """The logits of the next token are the row of the last one."""

    def __init__(self, logits, backend):
        self.logits = Param(Tensor(logits, backend))

    def new_cache(self, batch, capacity):
        return ()

    def forward_cached(self, ids, cache, *, positions, padding_mask):
        return self.logits.value[ids[:, -1]], cache


def greedy_without_a_cache(model, prompt, count, device):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(model.valid()(Tensor([tokens], device))[0, -1].argmax().item())
    return tokens[len(prompt) :]


@pytest.mark.parametrize("compile", [False, True])
def test_a_ragged_batch_gives_what_each_prompt_does_alone(backend, compile):
    model = scrambled(Model(backend))
    expected = [greedy_without_a_cache(model, prompt, 7, backend.inner) for prompt in PROMPTS]
    assert len({token for row in expected for token in row}) > 2
    assert ruda.generate(model, PROMPTS, 7, temperature=0, compile=compile) == expected
    assert ruda.generate(model, np.array(PROMPTS[:1]), 7, top_k=1, compile=compile) == expected[:1]


def test_each_row_ends_at_its_stop_token(device):
    counting = Table(np.roll(np.eye(6), 1, 1), device)
    tokens = ruda.generate(counting, [[0], [5, 2], [4]], 4, temperature=0, stop_tokens={3, 4})
    assert tokens == [[1, 2, 3], [3], [5, 0, 1, 2]]
    assert ruda.generate(counting, Tensor([[0]], device), 9, temperature=0, stop_tokens=1) == [[1]]
    assert ruda.generate(counting, [[0], [1]], 0) == [[], []]
    assert ruda.generate(counting, [], 3) == []


def test_a_row_that_has_ended_asks_for_no_further_positions(device):
    model = scrambled(Model(device, longest=5))
    stop, short = (
        greedy_without_a_cache(model, x, n, device) for x, n in ((PROMPTS[0], 1), ([6], 3))
    )
    assert stop[0] not in short[:-1]
    assert ruda.generate(model, PROMPTS[:2], 3, temperature=0, stop_tokens=stop) == [stop, short]


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_k": 99, "top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 3]),
        ({"temperature": 0.5, "top_p": 0.5}, [0, 1, 0, 0]),
        ({"temperature": 1e-60}, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_in_the_right_shares(device, options, weights):
    model = Table([[*np.log([1, 4, 2, 3]), -np.inf]] * 5, device)
    rows = ruda.generate(model, [[0]] * 2000, 2, **options)
    counts = collections.Counter(token for row in rows for token in row)
    assert set(counts) == set(np.flatnonzero(weights))
    np.testing.assert_allclose(
        [counts[x] / 4000 for x in range(4)], np.divide(weights, sum(weights)), atol=0.03
    )


def test_the_seed_fixes_the_tokens(device):
    model, runs = Table(np.zeros((9, 9)), device), []
    for seed in (1, 1, 2):
        ruda.seed(seed)
        runs.append(ruda.generate(model, PROMPTS, 6))
    assert runs[0] == runs[1] != runs[2]


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("row", [[0, np.nan], [-np.inf, -np.inf]])
def test_logits_without_a_choice_raise_unless_their_row_has_ended(device, temperature, row):
    model = Table([[-np.inf, 0, -np.inf], [*row, -np.inf], [-np.inf, -np.inf, 0]], device)
    with pytest.raises(FloatingPointError, match="new token 1"):
        ruda.generate(model, [[0]], 2, temperature=temperature)
    assert ruda.generate(model, [[0], [2]], 2, temperature=temperature, stop_tokens=1) == [
        [1],
        [2, 2],
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompts": [1, 2]}, "lists of integer tokens"),
        ({"prompts": "text"}, "lists of integer tokens"),
        ({"prompts": [[1], []]}, "prompt 1 is empty"),
        ({"max_new_tokens": -1}, "max_new_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"top_k": 0}, "top_k"),
        ({"top_p": 0}, "top_p"),
        ({"stop_tokens": ["</s>"]}, "a stop token"),
        ({"model": nn.Relu()}, "new_cache"),
    ],
)
def test_mistakes_are_refused(device, change, message):
    arguments = {"model": Table(np.eye(3), device), "prompts": [[1]], "max_new_tokens": 1}
    with pytest.raises((TypeError, ValueError), match=f"generate: .*{message}"):
        ruda.generate(**arguments | change)
