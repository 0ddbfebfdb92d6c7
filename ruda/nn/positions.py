"""Sinusoidal and rotary positions. They hold no tables, so they have no longest sequence."""

from ..module import Module
from ..tensor import Tensor, concat, dtypes, stack
from . import checks


def _waves(name: str, x: Tensor, d: int, base: float, start: int | Tensor) -> list[Tensor]:
    """The sine and cosine of position / base^(2i / d), as [seq, d / 2], for x of [..., seq, d]."""
    if x.ndim < 2 or x.shape[-1] != d:
        raise checks.shape_error(name, x, ..., "seq", d)
    if isinstance(start, Tensor):
        checks.shaped(name, start, what="start")
    else:
        checks.count(name, "start", start, least=0)
    wide = dtypes.working(x.dtype)  # half precision cannot count beyond 2,048
    rates = Tensor([base ** (-at / d) for at in range(0, d, 2)], x.backend, wide)
    angles = (Tensor.arange(x.shape[-2], x.backend) + start).astype(wide).expand_dims(1) * rates
    return [angles.sin().astype(x.dtype), angles.cos().astype(x.dtype)]


class PositionalEncoding(Module):
    """Adds the sinusoids of Vaswani et al. (2017) to [..., seq, d_model].

    Feature 2i gets sin(position / max_timescale^(2i / d_model)), and 2i + 1 gets the cosine.
    """

    def __init__(self, d_model: int, max_timescale: float = 10_000.0) -> None:
        self.d_model = checks.count("PositionalEncoding", "d_model", d_model)
        self.max_timescale = checks.number("PositionalEncoding", "max_timescale", max_timescale, 1)

    def forward(self, x: Tensor, start: int | Tensor = 0) -> Tensor:
        """`start` is the position of the first element."""
        x = checks.floats("PositionalEncoding", x)
        waves = _waves("PositionalEncoding", x, self.d_model, self.max_timescale, start)
        return x + stack(waves, -1).flatten(-2)[:, : self.d_model]


class RotaryEncoding(Module):
    """Turns pair i of the features of [..., seq, d] by position / theta^(2i / d) (Su et al., 2021).

    A pair is two neighbours, as in Burn. Without `interleaved` it is i and i + d / 2, as in the
    Llama models of Hugging Face.
    """

    def __init__(self, d: int, theta: float = 10_000.0, interleaved: bool = True) -> None:
        self.d, self.interleaved = checks.count("RotaryEncoding", "d", d), interleaved
        if d % 2:
            raise ValueError(f"RotaryEncoding: d must be even, got {d}")
        self.theta = checks.number("RotaryEncoding", "theta", theta, 1)

    def forward(self, x: Tensor, start: int | Tensor = 0) -> Tensor:
        """`start` is the position of the first element."""
        x = checks.floats("RotaryEncoding", x)
        sin, cos = _waves("RotaryEncoding", x, self.d, self.theta, start)
        a, b = (x[..., 0::2], x[..., 1::2]) if self.interleaved else x.split(2, -1)
        turned = [a * cos - b * sin, a * sin + b * cos]
        return stack(turned, -1).flatten(-2) if self.interleaved else concat(turned, -1)
