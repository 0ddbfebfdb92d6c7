"""SmolLM2 against `transformers`. Run with `-m slow -s` to see the differences."""

import numpy as np
import pytest

import ruda
from ruda import Tensor, nn
from tests.examples.test_pretrained import assert_within, example

pytestmark = pytest.mark.slow
QUESTIONS = ["Why is the sky blue, and why are sunsets red?", "Name a prime."]


@pytest.fixture(scope="module")
def llama():
    return example("llama", "tokenizers")


@pytest.fixture
def load_peer(torch):
    transformers = pytest.importorskip("transformers", reason="Llama's oracle is transformers")
    kind = transformers.AutoModelForCausalLM
    return lambda name: kind.from_pretrained(name, dtype=torch.float32, output_loading_info=True)


@pytest.fixture
def prompts(llama):
    return [llama.load_tokenizer().encode(llama.CHAT.format(text)).ids for text in QUESTIONS]


def test_logits_and_greedy_tokens_match(torch, device, llama, load_peer, prompts):
    model, (peer, _), expected = llama.load(device), load_peer(llama.MODEL), []
    for prompt in prompts:
        tokens = peer.generate(torch.tensor([prompt]), max_new_tokens=24, do_sample=False)
        expected.append(tokens[0, len(prompt) :].tolist())
        with torch.no_grad():
            assert_within(
                "SmolLM2 logits", model(Tensor(tokens.numpy(), device)), peer(tokens).logits
            )
    options = {"temperature": 0, "stop_tokens": peer.config.eos_token_id}
    assert ruda.generate(model, prompts, 24, compile=True, **options) == expected
    assert ruda.generate(model, prompts[1:], 24, **options) == expected[1:]


def test_8_bits_keep_the_perplexity(llama):
    from benchmarks.decoding import perplexity, text_tokens

    model, windows = llama.load(ruda.NumpyBackend()), text_tokens()[:512].reshape(2, 256)
    ratio = perplexity(model.map(nn.Quantize(8)), windows) / perplexity(model, windows)
    assert abs(ratio - 1) < 0.01


def test_the_example_writes_a_folder_for_transformers(
    torch, llama, load_peer, prompts, tmp_path, capsys
):
    llama.main(["--tokens", "4", "--steps", "3", "--seq", "32", "--out", str(tmp_path / "tuned")])
    before, *steps, tuned, quantized = capsys.readouterr().out.splitlines()
    assert before.startswith("before: ") and len(steps) == 3
    assert tuned.split(": ")[1] == quantized.split(": ")[1]
    peer, report = load_peer(tmp_path / "tuned")
    assert not any(report.values())
    original, ids = llama.load(ruda.NumpyBackend()), Tensor(prompts[:1], ruda.NumpyBackend())
    saved = original.load_file(tmp_path / "tuned" / "model.safetensors", llama.RECORDER)
    with torch.no_grad():
        assert_within("tuned logits", saved(ids), peer(torch.tensor(prompts[:1])).logits)
    assert np.abs(saved(ids).numpy() - original(ids).numpy()).max() > 0.1
