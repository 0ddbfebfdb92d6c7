"""Tune MiniLM on a CSV file of texts and labels, report F1, and export the classifier to ONNX.

Needs `pip install huggingface_hub tokenizers safetensors onnx`. The first run downloads 90 MB.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
import onnx  # noqa: F401  (if it is missing, fail before training and not after it)
import text_data
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import ruda
from ruda import Autodiff, CupyBackend, Module, NumpyBackend, Tensor, nn
from ruda.data import DataLoader, LengthSampler, pad_collate
from ruda.export import save_onnx
from ruda.optim import AdamW, ParamGroup
from ruda.record import SafetensorsRecorder
from ruda.train import FBeta, Learner

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MAX_TOKENS = 256  # longer texts are cut, as sentence-transformers cuts them
NAMES = {
    "embeddings.word_embeddings": "tokens",
    "embeddings.position_embeddings": "positions",
    "embeddings.token_type_embeddings": "segments",
    "embeddings.LayerNorm": "norm",
    "encoder.layer.*.attention.self": "encoder.layers.*.mha",
    "encoder.layer.*.attention.output.dense": "encoder.layers.*.mha.output",
    "encoder.layer.*.attention.output.LayerNorm": "encoder.layers.*.norm_1",
    "encoder.layer.*.intermediate.dense": "encoder.layers.*.pwff.linear_inner",
    "encoder.layer.*.output.dense": "encoder.layers.*.pwff.linear_outer",
    "encoder.layer.*.output.LayerNorm": "encoder.layers.*.norm_2",
    "embeddings.position_ids": None,
    "pooler": None,
}


class Bert(Module):
    def __init__(self, config, backend):
        d, epsilon = config["hidden_size"], config["layer_norm_eps"]
        sizes = config["intermediate_size"], config["num_attention_heads"]
        self.tokens = nn.Embedding(config["vocab_size"], d, backend=backend)
        self.positions = nn.Embedding(config["max_position_embeddings"], d, backend=backend)
        self.segments = nn.Embedding(config["type_vocab_size"], d, backend=backend)
        self.norm = nn.LayerNorm(d, epsilon, backend=backend)
        self.encoder = nn.TransformerEncoder(
            d, *sizes, config["num_hidden_layers"], epsilon=epsilon, backend=backend
        )

    def forward(self, ids, mask):
        positions = self.positions(Tensor.arange(ids.shape[1], ids.backend))
        x = self.tokens(ids) + positions + self.segments.weight.value[0]  # one text is segment 0
        return self.encoder(self.norm(x), padding_mask=mask)


class Classifier(Module):
    """Logits from token ids [batch, tokens], and a mask in which True is a real token."""

    def __init__(self, body, classes, backend):
        self.body, self.head = body, nn.Linear(body.encoder.d_model, classes, backend=backend)

    def forward(self, ids, mask):
        weights = mask[..., None].astype("float32")
        return self.head((self.body(ids, mask) * weights).sum(1) / weights.sum(1))


def load(backend):
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_bytes())
    recorder = SafetensorsRecorder(layout="pytorch", name_table=NAMES)
    return Bert(config, backend).load_file(hf_hub_download(MODEL, "model.safetensors"), recorder)


def tokenize(texts):
    settings = json.loads(Path(hf_hub_download(MODEL, "tokenizer.json")).read_bytes())
    settings["padding"], settings["truncation"]["max_length"] = None, MAX_TOKENS
    tokenizer = Tokenizer.from_str(json.dumps(settings))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from 1.0
    return [encoding.ids for encoding in tokenizer.encode_batch(texts)]


def split(labels):
    """The rows for training, and a fifth of each class for validation."""
    order, labels = np.random.RandomState(0).permutation(len(labels)), np.array(labels)
    valid = np.concatenate([order[labels[order] == label][::5] for label in np.unique(labels)])
    return np.setdiff1d(order, valid), np.sort(valid)


def batches(samples, size):
    sampler = LengthSampler([len(ids) for ids, _, _ in samples])
    return DataLoader(samples, size, sampler=sampler, collate=pad_collate())


def classify(model, batch):
    ids, mask, labels = batch
    logits = model(ids, mask)
    return {"loss": nn.cross_entropy(logits, labels), "predictions": logits, "targets": labels}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    text_data.add_arguments(parser)
    parser.add_argument("--backend", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--lr", type=float, default=5e-5, help="the head's is 50 times as high")
    parser.add_argument("--out", type=Path, default="text_classifier.onnx")
    args = parser.parse_args(arguments)

    out = args.out.expanduser()
    if out.is_dir() or not out.parent.is_dir():  # which would otherwise show only after training
        parser.error(f"--out must name a file in a folder that exists, got {out}")
    texts, labels, names = text_data.load(args)
    print(f"{len(texts)} texts: {dict(zip(names, np.bincount(labels).tolist()))}")
    samples = [(ids, [True] * len(ids), label) for ids, label in zip(tokenize(texts), labels)]
    backend = Autodiff(CupyBackend(0) if args.backend == "cuda" else NumpyBackend())
    ruda.seed(0)
    train, valid = (batches([samples[at] for at in rows], args.batch) for rows in split(labels))

    model = Classifier(load(backend), len(names), backend)
    optim = AdamW(epsilon=1e-8).init(groups=[ParamGroup("head.*", lr_factor=50)])
    learner = Learner(model, optim, args.lr, classify, metrics={"f1": FBeta()})
    model = learner.fit(train, valid, epochs=args.epochs).valid()
    print(f"macro F1 on the held-out fifth: {learner.history[-1]['valid_f1']:.4f}")

    ids, mask, _ = next(iter(valid))
    axes = {0: "batch", 1: "tokens"}
    inputs = Tensor(ids, backend.inner), Tensor(mask, backend.inner)
    save_onnx(model, inputs, out, dynamic_axes={0: axes, 1: axes})
    out.with_suffix(".labels.json").write_text(json.dumps(names))
    print(f"wrote {out}, and the names of its classes to {out.with_suffix('.labels.json')}")


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # a label may have letters that the terminal lacks
    main()
