"""The pretrained examples against PyTorch. Run with `-m slow -s` to see the differences."""

import importlib

import numpy as np
import pytest

from ruda import Tensor, nn
from tests.oracles import normal

pytestmark = pytest.mark.slow


def example(name, library):
    hub = pytest.importorskip("huggingface_hub", reason="the example needs huggingface_hub")
    for needed in (library, "safetensors"):
        pytest.importorskip(needed, reason=f"the example needs {needed}")
    module = importlib.import_module(f"examples.{name}")
    try:
        hub.hf_hub_download(module.MODEL, "model.safetensors")
    except OSError as error:
        pytest.skip(f"{module.MODEL} cannot be downloaded: {error}")
    return module


@pytest.fixture
def gpt2():
    return example("gpt2", "tokenizers")


@pytest.fixture
def resnet():
    return example("resnet", "PIL")


@pytest.fixture
def peer(torch, gpt2):
    transformers = pytest.importorskip("transformers", reason="GPT-2's oracle is transformers")
    return transformers.GPT2LMHeadModel.from_pretrained(gpt2.MODEL).eval()


@pytest.fixture
def batches(gpt2):
    return np.reshape(gpt2.load_tokenizer().encode(gpt2.TEXT).ids[: 20 * 2 * 17], (20, 2, 17))


def assert_within(what, ours, theirs):
    difference = np.abs(np.asarray(ours) - np.asarray(theirs)).max()
    print(f"{what}: largest difference {difference:.1e}")
    assert difference < 1e-3


def test_gpt2_logits_and_cached_generation_match(torch, backend, gpt2, peer, batches):
    model, ids = gpt2.load(backend), batches[0, :, :-1]
    with torch.no_grad():
        expected = peer(torch.tensor(ids)).logits
    assert_within("GPT-2 logits", model.valid()(Tensor(ids, backend.inner)), expected)
    prompt = ids[0, :2].tolist()
    expected = peer.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)
    assert gpt2.generate(model, prompt, 6, 0, backend) == expected[0].tolist()


def follow(torch, backend, gpt2, model, peer, params, batches, lr):
    """Our losses and PyTorch's over the same batches."""
    optim, theirs = torch.optim.AdamW(params, lr, eps=1e-8, weight_decay=0.01), []
    for ids in torch.tensor(batches):
        logits = peer(ids[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
        optim.zero_grad()
        loss.backward()
        optim.step()
        theirs.append(loss.item())
    ours = [loss for _, loss in gpt2.fine_tune(model, batches, lr, backend)]
    assert len(ours) == 20
    assert ours[-1] < ours[0] / 2
    return ours, theirs


def test_gpt2_full_fine_tuning_follows_pytorch(torch, backend, gpt2, peer, batches):
    losses = follow(
        torch, backend, gpt2, gpt2.load(backend), peer, peer.parameters(), batches, 1e-4
    )
    assert_within("losses of full fine-tuning", *losses)


def test_gpt2_lora_fine_tuning_follows_pytorch(torch, backend, gpt2, peer, batches):
    model = gpt2.load(backend).map(nn.Lora(8, 16, targets=["*.query", "*.value"]))
    record = model.into_record(trainable_only=True)
    params = {path: torch.tensor(value, requires_grad=True) for path, value in record.items()}
    assert len(params) == 6 * 2 * 2

    def adapter(at):
        def hook(layer, inputs, packed):
            paths = (f"body.layers.{at}.mha.{name}.lora_" for name in ("query", "value"))
            q, v = (inputs[0] @ params[f"{path}a"] @ params[f"{path}b"] * 2 for path in paths)
            return packed + torch.cat([q, torch.zeros_like(q), v], -1)

        return hook

    for at, block in enumerate(peer.requires_grad_(False).transformer.h):
        block.attn.c_attn.register_forward_hook(adapter(at))
    losses = follow(torch, backend, gpt2, model, peer, params.values(), batches, 2e-3)
    assert_within("losses of LoRA fine-tuning", *losses)


def test_the_gpt2_example_runs(gpt2, capsys):
    gpt2.main(["--tokens", "6", "--steps", "2", "--batch", "2", "--seq", "16"])
    before, first, second, after = capsys.readouterr().out.splitlines()
    assert before[9:].startswith("The robot") and after[8:].startswith("The robot")
    assert 0 < float(first.split()[-1]) < 10 and second.startswith("step 2")


def resnet_in_pytorch(functional, weights, x):
    def conv_norm(x, conv, norm, stride):
        kernel = weights[f"{conv}.weight"]
        fields = ("running_mean", "running_var", "weight", "bias")
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        return functional.batch_norm(x, *(weights[f"{norm}.{field}"] for field in fields))

    x = functional.max_pool2d(conv_norm(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for at in (f"layer{stage}.{block}." for stage in "1234" for block in "01"):
        shrinks = f"{at}downsample.0.weight" in weights
        y = conv_norm(x, f"{at}conv1", f"{at}bn1", 1 + shrinks).relu()
        x = conv_norm(x, f"{at}downsample.0", f"{at}downsample.1", 2) if shrinks else x
        x = (conv_norm(y, f"{at}conv2", f"{at}bn2", 1) + x).relu()
    return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


def test_resnet_logits_match(torch, device, resnet):
    path, x = resnet.hf_hub_download(resnet.MODEL, "model.safetensors"), normal(1, 3, 224, 224)
    weights = importlib.import_module("safetensors.torch").load_file(path)
    expected = resnet_in_pytorch(torch.nn.functional, weights, torch.tensor(x))
    assert_within("ResNet logits", resnet.load(device)(Tensor(x, device)), expected)


def test_the_resnet_example_knows_a_flower(resnet, capsys):
    datasets = pytest.importorskip("sklearn.datasets", reason="the picture is scikit-learn's")
    (flower,) = [name for name in datasets.load_sample_images().filenames if "flower" in name]
    resnet.main([flower])
    assert "daisy" in capsys.readouterr().out
