"""Llama in ruda: load SmolLM2, generate, tune with LoRA, save for `transformers`, and quantize.

Needs `pip install huggingface_hub tokenizers safetensors ml_dtypes`. It downloads 270 MB once.
"""

import argparse
import json
import shutil
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import ruda
from ruda import Autodiff, CupyBackend, Module, NumpyBackend, Tensor, nn
from ruda.optim import AdamW, GradientsParams
from ruda.record import SafetensorsRecorder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COPIED = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
TEXT = "".join(
    CHAT.format(f"What is {n} plus one?") + f"Arr, that be {n + 1}, matey!<|im_end|>\n"
    for n in range(10, 70)
)
NAMES = {
    "model.embed_tokens": "tokens",
    "model.layers.*.self_attn.q_proj": "body.layers.*.mha.query",
    "model.layers.*.self_attn.k_proj": "body.layers.*.mha.key",
    "model.layers.*.self_attn.v_proj": "body.layers.*.mha.value",
    "model.layers.*.self_attn.o_proj": "body.layers.*.mha.output",
    "model.layers.*.mlp.gate_proj": "body.layers.*.pwff.linear_gate",
    "model.layers.*.mlp.up_proj": "body.layers.*.pwff.linear_inner",
    "model.layers.*.mlp.down_proj": "body.layers.*.pwff.linear_outer",
    "model.layers.*.input_layernorm": "body.layers.*.norm_1",
    "model.layers.*.post_attention_layernorm": "body.layers.*.norm_2",
    "model.norm": "norm",
}
RECORDER = SafetensorsRecorder("bfloat16", layout="pytorch", name_table=NAMES)


class Llama(Module):
    """With the head tied to the tokens, as in the small models of the family."""

    def __init__(self, config, backend):
        if (config["model_type"], config["hidden_act"]) != ("llama", "silu"):
            raise ValueError("this is Llama with SiLU; other models' files may fit but differ")
        d, heads = config["hidden_size"], config["num_attention_heads"]
        d_head, epsilon = config.get("head_dim") or d // heads, config["rms_norm_eps"]
        rope = config.get("rope_parameters") or config.get("rope_scaling")
        theta = config.get("rope_theta") or rope["rope_theta"]
        self.tokens = nn.Embedding(config["vocab_size"], d, backend=backend)
        self.body = nn.TransformerEncoder(
            *(d, config["intermediate_size"], heads, config["num_hidden_layers"]),
            dropout=0,
            norm_first=True,
            n_kv_heads=config["num_key_value_heads"],
            d_head=d_head,
            bias=False,
            norm="rms",
            gated=True,
            activation=nn.silu,
            epsilon=epsilon,
            rotary=nn.RotaryEncoding(d_head, theta, interleaved=False, scaling=rope),
            backend=backend,
        )
        self.norm = nn.RmsNorm(d, epsilon, backend=backend)

    def forward(self, ids, padding_mask=None):
        x = self.body(self.tokens(ids), padding_mask=padding_mask, causal=True)
        return self.tokens.project(self.norm(x))

    def new_cache(self, batch, capacity):
        return self.body.new_cache(batch, capacity)

    def forward_cached(self, ids, cache, **options):
        x, cache = self.body.forward_cached(self.tokens(ids), cache, **options)
        return self.tokens.project(self.norm(x[:, -1])), cache


def load(backend):
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_bytes())
    return Llama(config, backend).load_file(hf_hub_download(MODEL, "model.safetensors"), RECORDER)


def load_tokenizer():
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from version 1.0


def save(model, folder):
    """A folder for `AutoModelForCausalLM.from_pretrained`."""
    model.save_file(folder / "model.safetensors", RECORDER)
    for name in COPIED:
        shutil.copyfile(hf_hub_download(MODEL, name), folder / name)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--prompt", default="What is 83 plus one?")
    parser.add_argument("--tokens", type=int, default=40, help="the most to generate")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--text", type=Path, help="a file to fine-tune on")
    parser.add_argument("--encoding", default="utf-8-sig", help="of that file; by default UTF-8")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--seq", type=int, default=64)
    parser.add_argument("--bits", type=int, choices=[8, 4], default=8)
    parser.add_argument("--out", type=Path, default="llama-tuned", help="the folder to write")
    args = parser.parse_args(arguments)

    try:
        lines = args.text.expanduser().read_text(args.encoding) if args.text else TEXT
        (folder := args.out.expanduser()).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot use {error.filename}: {error.strerror}")
    except (LookupError, UnicodeError) as error:
        parser.error(f"cannot read {args.text}: {error}; name its encoding with --encoding")
    tokenizer = load_tokenizer()
    text = np.array(tokenizer.encode(lines).ids)
    if len(text) <= args.seq:
        parser.error(f"the text has {len(text)} tokens, and needs more than --seq {args.seq}")
    backend = Autodiff(CupyBackend(0) if args.backend == "cuda" else NumpyBackend())
    ruda.seed(0)

    def answer(model):
        prompt, end = tokenizer.encode(CHAT.format(args.prompt)), tokenizer.encode("<|im_end|>")
        options = {"temperature": args.temperature, "top_p": 0.9, "stop_tokens": end.ids}
        return tokenizer.decode(ruda.generate(model, [prompt.ids], args.tokens, **options)[0])

    model = load(backend)
    print(f"before: {answer(model)!r}")
    model, optim = model.map(nn.Lora(8, 16, targets=["*.query", "*.value"])), AdamW().init()
    starts = np.random.default_rng(0).integers(len(text) - args.seq, size=(args.steps, 2, 1))
    for step, batch in enumerate(text[starts + np.arange(args.seq + 1)], 1):
        ids = Tensor(batch, backend)
        loss = nn.cross_entropy(model(ids[:, :-1]), ids[:, 1:])
        model = optim.step(2e-3, model, GradientsParams.from_grads(loss.backward(), model))
        print(f"step {step}: loss {loss.item():.4f}")
    model = model.map(nn.MergeLora())
    save(model, folder)
    print(f"tuned, and saved in {folder}: {answer(model)!r}")
    print(f"in {args.bits} bits: {answer(model.map(nn.Quantize(args.bits)))!r}")


if __name__ == "__main__":
    main()
