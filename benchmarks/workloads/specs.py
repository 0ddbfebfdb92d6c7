"""The benchmark's workloads: a model's sizes, and a batch of random data."""

from dataclasses import dataclass, replace

import numpy as np

LR, WEIGHT_DECAY, EPSILON = 1e-3, 0.01, 1e-8
# The precisions of products, with how far apart the first losses of two contenders may be.
PRECISIONS = {"float32": 1e-3, "tf32": 1e-2, "bfloat16": 5e-2}
# For each block of `mobile`: the expansion, the output width over the stem's, kernel and stride.
MOBILE_BLOCKS = ((1, 1, 3, 1), (4, 2, 3, 2), (4, 2, 3, 1), (4, 3, 5, 2), (4, 3, 5, 1), (4, 4, 3, 2))


@dataclass(frozen=True)
class Spec:
    """`sizes` are, by kind:

    mlp, policy: the widths of the layers      cnn: side, channels, channels, hidden, classes
    gpt: blocks, width, heads, vocab, tokens   resnet, deep, mobile: side, first width, classes
    lstm, gru: tokens, vocab, embedding, hidden                 unet: side, first width, groups
    table: ids, rows, width, classes           decode: width, hidden, blocks
    encoder: blocks, width, heads, vocab, most tokens, fewest tokens, classes
    """

    kind: str
    batch: int
    sizes: tuple[int, ...]

    @property
    def is_inference(self) -> bool:
        return self.kind in ("decode", "policy")

    @property
    def is_ragged(self) -> bool:
        """Whether each batch has a length of its own."""
        return self.kind == "encoder"

    def data(self, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
        generator, sizes, batch = np.random.default_rng(seed), self.sizes, self.batch
        if self.kind in ("gpt", "lstm", "gru"):
            tokens, vocabulary = (sizes[4], sizes[3]) if self.kind == "gpt" else sizes[:2]
            x, y = generator.integers(vocabulary, size=(2, batch, tokens))
            return x, y
        if self.kind == "encoder":
            tokens = generator.integers(sizes[5], sizes[4], endpoint=True)
            x = generator.integers(sizes[3], size=(batch, tokens))
        elif self.kind == "table":
            x = generator.integers(sizes[1], size=(batch, sizes[0]))
        elif self.kind in ("mlp", "policy", "decode"):
            x = generator.standard_normal((batch, sizes[0]), np.float32)
        else:
            channels = 1 if self.kind == "cnn" else 3
            x = generator.standard_normal((batch, channels, sizes[0], sizes[0]), np.float32)
        if self.kind == "unet":
            return x, generator.standard_normal(x.shape, np.float32)
        return x, generator.integers(sizes[-1], size=batch)


MAIN = {
    "tiny": Spec("mlp", 32, (64, 64, 64, 10)),
    "mlp": Spec("mlp", 128, (784, 512, 512, 10)),
    "cnn": Spec("cnn", 64, (28, 32, 64, 128, 10)),
    "gpt": Spec("gpt", 16, (4, 128, 4, 256, 64)),
    "resnet": Spec("resnet", 32, (32, 16, 10)),
    "lstm-short": Spec("lstm", 32, (32, 256, 64, 128)),
}
USERS = {  # shaped like the models that people train
    "long": Spec("gpt", 1, (2, 128, 4, 256, 4096)),
    "ragged": Spec("encoder", 8, (2, 128, 4, 1000, 128, 10, 4)),
    "vocabulary": Spec("gpt", 4, (1, 256, 4, 50257, 64)),
    "wide": Spec("gpt", 2, (2, 768, 12, 256, 256)),
    "mobile": Spec("mobile", 16, (64, 16, 10)),
    "deep": Spec("deep", 8, (64, 64, 10)),
    "unet": Spec("unet", 8, (32, 32, 8)),
    "lstm": Spec("lstm", 16, (256, 256, 64, 128)),
    "gru": Spec("gru", 16, (256, 256, 64, 128)),
    "table": Spec("table", 256, (8, 500_000, 32, 10)),
    "decode": Spec("decode", 1, (576, 1536, 12)),
    "policy": Spec("policy", 1, (8, 64, 64, 4)),
}
ODD = {
    "tiny-odd": Spec("mlp", 29, (61, 67, 59, 11)),
    "mlp-odd": Spec("mlp", 117, (773, 499, 523, 11)),
    "cnn-odd": Spec("cnn", 59, (31, 29, 61, 131, 11)),
    "gpt-odd": Spec("gpt", 15, (4, 135, 5, 251, 61)),
    "long-odd": Spec("gpt", 1, (2, 135, 5, 251, 3001)),
    "ragged-odd": Spec("encoder", 7, (2, 135, 5, 997, 141, 13, 3)),
    "vocabulary-odd": Spec("gpt", 3, (1, 243, 3, 41113, 71)),
    "wide-odd": Spec("gpt", 3, (2, 715, 11, 251, 167)),
    "mobile-odd": Spec("mobile", 13, (71, 19, 11)),
    "deep-odd": Spec("deep", 7, (71, 59, 11)),
    "unet-odd": Spec("unet", 7, (34, 35, 5)),
    "lstm-odd": Spec("lstm", 13, (271, 251, 59, 139)),
    "gru-odd": Spec("gru", 13, (271, 251, 59, 139)),
    "table-odd": Spec("table", 251, (7, 450_001, 37, 11)),
    "decode-odd": Spec("decode", 3, (571, 1499, 11)),
    "policy-odd": Spec("policy", 1, (11, 61, 67, 3)),
}
TENFOLD = {
    f"{name}-x10": replace(MAIN[name], batch=MAIN[name].batch * 10)
    for name in ("tiny", "mlp", "cnn", "gpt")
}
LENGTHS = {f"long-{n}": Spec("gpt", 1, (2, 128, 4, 256, n)) for n in (1600, 16000)}
LARGE = {  # enough to fill a GPU, with batches whose upload is a small part of a step
    "mlp-large": Spec("mlp", 8192, (256, 4096, 4096, 4096, 1000)),
    "cnn-large": Spec("cnn", 512, (64, 64, 128, 512, 100)),
    "gpt-large": Spec("gpt", 32, (12, 768, 12, 8192, 512)),
    "long-large": Spec("gpt", 2, (4, 1024, 8, 8192, 8192)),
    "mobile-large": Spec("mobile", 32, (224, 32, 1000)),
}
SETS = {
    "main": MAIN,
    "users": USERS,
    "odd": ODD,
    "tenfold": TENFOLD,
    "lengths": LENGTHS,
    "large": LARGE,
}
SPECS = {name: spec for group in SETS.values() for name, spec in group.items()}
