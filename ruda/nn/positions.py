"""Sinusoidal and rotary positions. They hold no tables, so they have no longest sequence."""

from collections.abc import Sequence

from ..module import Module
from ..tensor import Tensor, concat, dtypes, stack
from . import checks, frequencies

SCALING = checks.Setting[frequencies.Scaling | None]("scaling", None)


def _angles(
    name: str,
    x: Tensor,
    d: int,
    rates: Sequence[float],
    start: int | Tensor,
    positions: Tensor | None,
) -> Tensor:
    """position · rate, as [seq, d / 2] or [batch, ..., seq, d / 2], for x of [..., seq, d]."""
    if x.ndim < 2 or x.shape[-1] != d:
        raise checks.shape_error(name, x, ..., "seq", d)
    seq = x.shape[-2]
    if isinstance(start, Tensor):
        checks.shaped(name, start, what="start")
    else:
        checks.count(name, "start", start, least=0)
    if positions is None:
        positions = Tensor.arange(seq, x.backend)
    elif checks.tensor(name, positions).dtype == bool:
        raise TypeError(f"{name}: positions are numbers, got bool; a mask goes in padding_mask")
    elif x.ndim == 2 or positions.ndim == 1:
        checks.shaped(name, positions, seq, what="positions")
    else:
        if positions.shape != (1, seq):
            checks.shaped(name, positions, x.shape[0], seq, what="positions")
        positions = positions.reshape(positions.shape[0], *[1] * (x.ndim - 3), seq)
    wide = dtypes.working(x.dtype)  # half precision cannot count beyond 2,048
    return (positions + start).astype(wide).expand_dims(-1) * Tensor(rates, x.backend, wide)


class PositionalEncoding(Module):
    """Adds the sinusoids of Vaswani et al. (2017) to [..., seq, d_model].

    Feature 2i gets sin(position / max_timescale^(2i / d_model)), and 2i + 1 gets the cosine.
    """

    def __init__(self, d_model: int, max_timescale: float = 10_000.0) -> None:
        self.d_model = checks.count("PositionalEncoding", "d_model", d_model)
        self.max_timescale = checks.number("PositionalEncoding", "max_timescale", max_timescale, 1)

    def forward(
        self, x: Tensor, start: int | Tensor = 0, *, positions: Tensor | None = None
    ) -> Tensor:
        """The elements stand at start + `positions`: [batch, seq] or [seq], by default 0, 1, ..."""
        x = checks.floats("PositionalEncoding", x)
        rates = frequencies.plain(self.d_model, self.max_timescale)
        angles = _angles("PositionalEncoding", x, self.d_model, rates, start, positions)
        waves = [angles.sin().astype(x.dtype), angles.cos().astype(x.dtype)]
        return x + stack(waves, -1).flatten(-2)[..., : self.d_model]


class RotaryEncoding(Module):
    """Turns pair i of the features of [..., seq, d] by position / theta^(2i / d) (Su et al., 2021).

    A pair is two neighbours, as in Burn. Without `interleaved` it is i and i + d / 2, as in the
    Llama models of Hugging Face.

    `scaling` stretches it over a longer context. It is the `rope_scaling` or `rope_parameters` of a
    Hugging Face config, with the type "linear", "llama3" or "yarn", or a function from the array of
    the d / 2 frequencies to new ones.
    """

    scaling = SCALING

    def __init__(
        self,
        d: int,
        theta: float = 10_000.0,
        interleaved: bool = True,
        *,
        scaling: frequencies.Scaling | None = None,
    ) -> None:
        self.d, self.interleaved = checks.count("RotaryEncoding", "d", d), interleaved
        if d % 2:
            raise ValueError(f"RotaryEncoding: d must be even, got {d}")
        self.theta = checks.number("RotaryEncoding", "theta", theta, 1)
        frequencies.scaled(self.d, self.theta, scaling)  # so that a bad one raises here
        SCALING.set(self, scaling)

    def forward(
        self, x: Tensor, start: int | Tensor = 0, *, positions: Tensor | None = None
    ) -> Tensor:
        """The elements stand at start + `positions`: [batch, seq] or [seq], by default 0, 1, ..."""
        x = checks.floats("RotaryEncoding", x)
        rates, amplitude = frequencies.scaled(self.d, self.theta, SCALING.of(self))
        angles = _angles("RotaryEncoding", x, self.d, rates, start, positions)
        sin, cos = angles.sin(), angles.cos()
        if amplitude != 1:
            sin, cos = sin * amplitude, cos * amplitude
        sin, cos = sin.astype(x.dtype), cos.astype(x.dtype)
        a, b = (x[..., 0::2], x[..., 1::2]) if self.interleaved else x.split(2, -1)
        turned = [a * cos - b * sin, a * sin + b * cos]
        return stack(turned, -1).flatten(-2) if self.interleaved else concat(turned, -1)
