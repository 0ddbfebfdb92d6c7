"""Train a character-level GPT on a text file, and sample from it."""

import argparse
import sys
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import ruda
from ruda import Autodiff, CupyBackend, Distribution, Module, NumpyBackend, Tensor, nn
from ruda.data import DataLoader
from ruda.optim import AdamW, CosineLr, GradientClipping
from ruda.train import Learner


class Gpt(Module):
    def __init__(self, letters, context, width, layers, backend):
        self.letters = nn.Embedding(letters, width, backend=backend)
        self.positions = nn.Embedding(context, width, backend=backend)
        self.body = nn.TransformerEncoder(
            width, 4 * width, 4, layers, dropout=0.1, norm_first=True, backend=backend
        )
        self.norm = nn.LayerNorm(width, backend=backend)
        self.head = nn.Linear(width, letters, backend=backend)

    def forward(self, tokens):
        x = self.letters(tokens) + self.positions(Tensor.arange(tokens.shape[1], tokens.backend))
        return self.head(self.norm(self.body(x, causal=True)))


def read_text(path, encoding="utf-8-sig"):
    try:
        return path.expanduser().read_text(encoding)
    except OSError as error:
        raise SystemExit(f"cannot read {path}: {error.strerror}") from None
    except (LookupError, UnicodeError) as error:
        remedy = "name its encoding, such as --encoding cp1252 or --encoding utf-16"
        raise SystemExit(f"cannot read {path} as {encoding}: {error}; {remedy}") from None


def next_letter_loss(model, windows):
    logits = model(windows[:, :-1])
    return nn.cross_entropy(logits.reshape(-1, logits.shape[-1]), windows[:, 1:].reshape(-1))


def sample(model, tokens, count, context, temperature, backend):
    for _ in range(count):
        window = tokens[-context:]
        # No letter sees later ones, so padding changes nothing and keeps the shape fixed.
        padded = Tensor([window + [0] * (context - len(window))], backend)
        logits = model(padded)[0, len(window) - 1]
        gumbel = -(-Tensor.random(logits.shape, Distribution.Default, backend).log()).log()
        tokens = [*tokens, (logits + temperature * gumbel).argmax().item()]
    return tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--encoding", default="utf-8-sig", help="of the text; by default UTF-8")
    parser.add_argument("--backend", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--context", type=int, default=64)
    parser.add_argument("--width", type=int, default=128, help="a multiple of 4")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--sample", type=int, default=400, help="the characters to generate")
    parser.add_argument("--temperature", type=float, default=0.8)
    parser.add_argument("--folder", help="keep checkpoints and metrics here, and resume from it")
    parser.add_argument("--compile", action="store_true", help="use ruda.compile")
    args = parser.parse_args()

    text = read_text(args.text, args.encoding)
    if len(text) < (least := 10 * (args.context + 1)):
        parser.error(f"{args.text} has {len(text)} characters, and this --context needs {least}")
    codes, tokens = np.unique(np.frombuffer(text.encode("utf-32-le"), "<u4"), return_inverse=True)
    print(f"{len(text):,} characters, {len(codes)} different ones", flush=True)

    backend = Autodiff(CupyBackend(0) if args.backend == "cuda" else NumpyBackend())
    ruda.seed(0)
    parts = np.split(tokens, [len(tokens) - len(tokens) // 10])
    train_windows, valid_windows = (sliding_window_view(x, args.context + 1) for x in parts)
    train = DataLoader(train_windows[:: max(args.context // 4, 1)], 16, shuffle=True)
    valid = DataLoader(valid_windows[:: args.context], 16)

    model = Gpt(len(codes), args.context, args.width, args.layers, backend)
    optim = AdamW(weight_decay=0.1).init(grad_clipping=GradientClipping.global_norm(1.0))
    steps = args.epochs * len(train)
    lr = CosineLr(3e-3, steps).with_warmup(steps // 20)
    learner = Learner(model, optim, lr, next_letter_loss, folder=args.folder, compile=args.compile)
    learner.fit(train, valid, epochs=args.epochs)

    best, prompt = learner.best_model().valid(), tokens[:8].tolist()
    sampled = sample(best, prompt, args.sample, args.context, args.temperature, backend.inner)
    sys.stdout.reconfigure(errors="replace")
    print("\n" + "".join(map(chr, codes[sampled])))


if __name__ == "__main__":
    main()
