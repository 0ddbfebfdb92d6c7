"""GPT-2 in ruda: load distilgpt2's weights, generate text, fine-tune with LoRA, generate again.

Needs `pip install huggingface_hub tokenizers safetensors`. The first run downloads 350 MB.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import ruda
from ruda import Autodiff, CupyBackend, Module, NumpyBackend, Tensor, nn
from ruda.optim import AdamW, GradientsParams
from ruda.record import SafetensorsRecorder

MODEL = "distilbert/distilgpt2"
TEXT = "".join(f"The robot counted {n} stars, and then it counted one more.\n" for n in range(60))
RENAME = {
    r"^transformer\.": "",
    "wte": "tokens",
    "wpe": "positions",
    "h": "body.layers",
    "ln_f": "norm",
    r"ln_(\d)": r"norm_\1",
    r"(norm(_\d)?)\.weight": r"\1.gamma",
    r"(norm(_\d)?)\.bias": r"\1.beta",
    r"attn\.c_proj": "mha.output",
    r"mlp\.c_fc": "pwff.linear_inner",
    r"mlp\.c_proj": "pwff.linear_outer",
}


class Gpt2(Module):
    def __init__(self, config, backend):
        d, epsilon = config["n_embd"], config["layer_norm_epsilon"]
        sizes = d, 4 * d, config["n_head"], config["n_layer"]
        self.tokens = nn.Embedding(config["vocab_size"], d, backend=backend)
        self.positions = nn.Embedding(config["n_positions"], d, backend=backend)
        self.body = nn.TransformerEncoder(
            *sizes,
            dropout=0,
            norm_first=True,
            activation=nn.Gelu(True),
            epsilon=epsilon,
            backend=backend,
        )
        self.norm = nn.LayerNorm(d, epsilon, backend=backend)

    def forward(self, ids):
        x = self.embed(ids, Tensor.arange(ids.shape[1], ids.backend))
        return self.head(self.body(x, causal=True))

    def new_cache(self, batch, capacity):
        return self.body.new_cache(batch, capacity)

    def forward_cached(self, ids, cache, *, positions, padding_mask):
        x = self.embed(ids, positions)
        x, cache = self.body.forward_cached(x, cache, padding_mask=padding_mask)
        return self.head(x[:, -1]), cache

    def embed(self, ids, positions):
        return self.tokens(ids) + self.positions(positions)

    def head(self, x):
        return self.tokens.project(self.norm(x))


def load(backend):
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_bytes())
    # GPT-2 keeps its matrices as [in, out], as ruda does and PyTorch's Linear does not.
    recorder = SafetensorsRecorder(layout="ruda", rename=RENAME)
    tree = recorder.load(hf_hub_download(MODEL, "model.safetensors"))
    params = tree["params"]
    for layer in (f"body.layers.{at}" for at in range(config["n_layer"])):
        del params[f"{layer}.attn.bias"]  # the causal mask
        for field in ("weight", "bias"):
            packed = params.pop(f"{layer}.attn.c_attn.{field}")["value"]
            for name, part in zip(("query", "key", "value"), np.split(packed, 3, -1)):
                params[f"{layer}.mha.{name}.{field}"] = {"value": part}
    return Gpt2(config, backend).load_record(tree)


def load_tokenizer():
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from version 1.0


def generate(model, prompt, count, temperature, backend):
    """The prompt and `count` more tokens. At temperature 0 each is the likeliest one."""
    (new,) = ruda.generate(model, Tensor([prompt], backend), count, temperature=temperature)
    return [*prompt, *new]


def fine_tune(model, batches, lr, backend):
    """Yields the model and the loss after each batch of [batch, seq + 1] tokens."""
    optim = AdamW(epsilon=1e-8, weight_decay=0.01).init()
    for batch in batches:
        ids = Tensor(batch, backend)
        loss = nn.cross_entropy(model(ids[:, :-1]), ids[:, 1:])
        model = optim.step(lr, model, GradientsParams.from_grads(loss.backward(), model))
        yield model, loss.item()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--prompt", default="The robot")
    parser.add_argument("--tokens", type=int, default=30, help="how many to generate")
    parser.add_argument("--temperature", type=float, default=0.7)
    parser.add_argument("--text", type=Path, help="a file to fine-tune on")
    parser.add_argument("--encoding", default="utf-8-sig", help="of that file; by default UTF-8")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--seq", type=int, default=32)
    parser.add_argument("--lr", type=float, default=2e-3)
    args = parser.parse_args(arguments)

    try:
        lines = args.text.expanduser().read_text(args.encoding) if args.text else TEXT
    except OSError as error:
        parser.error(f"cannot read {args.text}: {error.strerror}")
    except (LookupError, UnicodeError) as error:
        parser.error(f"cannot read {args.text}: {error}; name its encoding with --encoding")
    tokenizer = load_tokenizer()
    prompt = tokenizer.encode(args.prompt or "\n").ids
    text = np.array(tokenizer.encode(lines).ids)
    if len(text) <= args.seq:
        parser.error(f"the text has {len(text)} tokens, and needs more than --seq {args.seq}")
    backend = Autodiff(CupyBackend(0) if args.backend == "cuda" else NumpyBackend())
    ruda.seed(0)

    def sample(model):
        return tokenizer.decode(generate(model, prompt, args.tokens, args.temperature, backend))

    model = load(backend)
    print(f"before: {sample(model)!r}")
    model = model.map(nn.Lora(rank=8, alpha=16, targets=["*.query", "*.value"]))
    starts = np.random.default_rng(0).integers(len(text) - args.seq, size=(args.steps, args.batch))
    batches = text[starts[..., None] + np.arange(args.seq + 1)]
    for step, (tuned, loss) in enumerate(fine_tune(model, batches, args.lr, backend), 1):
        model = tuned
        print(f"step {step}: loss {loss:.4f}")
    print(f"after: {sample(model.map(nn.MergeLora()))!r}")


if __name__ == "__main__":
    main()
