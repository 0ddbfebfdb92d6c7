"""The benchmark's workloads: a model's sizes, and a batch of random data."""

import itertools
from dataclasses import dataclass, replace

import numpy as np

LR, WEIGHT_DECAY, EPSILON = 1e-3, 0.01, 1e-8


@dataclass(frozen=True)
class Spec:
    """`sizes` are, by kind:

    mlp: the widths of the layers              cnn: side, channels, channels, hidden, classes
    gpt: blocks, width, heads, vocab, tokens   resnet: side, first width, classes
    lstm: tokens, vocab, embedding, hidden
    """

    kind: str
    batch: int
    sizes: tuple[int, ...]

    def data(self, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
        generator, sizes = np.random.default_rng(seed), self.sizes
        if self.kind in ("gpt", "lstm"):
            tokens, vocabulary = (sizes[4], sizes[3]) if self.kind == "gpt" else sizes[:2]
            x, y = generator.integers(vocabulary, size=(2, self.batch, tokens))
            return x, y
        side = sizes[0]
        shape = {"mlp": (side,), "cnn": (1, side, side), "resnet": (3, side, side)}[self.kind]
        x = generator.standard_normal((self.batch, *shape), np.float32)
        return x, generator.integers(sizes[-1], size=self.batch)

    def flops(self) -> int:
        """The matrix arithmetic of a step. A first layer has no gradient for its input."""
        sizes = self.sizes
        if self.kind == "mlp":
            products = [a * b for a, b in itertools.pairwise(sizes)]
        elif self.kind == "cnn":
            side, first, second, hidden, classes = sizes
            products = [side**2 * 9 * first, (side // 2) ** 2 * 9 * first * second]
            products += [(side // 4) ** 2 * second * hidden, hidden * classes]
        elif self.kind == "gpt":
            blocks, width, _, vocabulary, tokens = sizes
            products = [0, tokens * width * (blocks * (12 * width + 2 * tokens) + vocabulary)]
        elif self.kind == "resnet":
            unit = sizes[0] ** 2 * sizes[1] ** 2
            products = [sizes[0] ** 2 * 27 * sizes[1], 18 * unit, 14 * unit, 14 * unit]
        else:
            tokens, vocabulary, embedding, hidden = sizes
            products = [0, tokens * hidden * (4 * (embedding + hidden) + vocabulary)]
        return 2 * self.batch * (3 * sum(products) - products[0])


MAIN = {
    "tiny": Spec("mlp", 32, (64, 64, 64, 10)),
    "mlp": Spec("mlp", 128, (784, 512, 512, 10)),
    "cnn": Spec("cnn", 64, (28, 32, 64, 128, 10)),
    "gpt": Spec("gpt", 16, (4, 128, 4, 256, 64)),
}
OTHERS = {
    "resnet": Spec("resnet", 32, (32, 16, 10)),
    "lstm": Spec("lstm", 32, (32, 256, 64, 128)),
    "tiny-odd": Spec("mlp", 29, (61, 67, 59, 11)),
    "mlp-odd": Spec("mlp", 117, (773, 499, 523, 11)),
    "cnn-odd": Spec("cnn", 59, (31, 29, 61, 131, 11)),
    "gpt-odd": Spec("gpt", 15, (4, 135, 5, 251, 61)),
}
TENFOLD = {f"{name}-x10": replace(spec, batch=spec.batch * 10) for name, spec in MAIN.items()}
LARGE = {  # enough to fill a GPU
    "mlp-large": Spec("mlp", 8192, (4096, 4096, 4096, 1000)),
    "cnn-large": Spec("cnn", 512, (64, 64, 128, 512, 100)),
    "gpt-large": Spec("gpt", 32, (12, 768, 12, 8192, 512)),
}
SPECS = MAIN | OTHERS | TENFOLD | LARGE
