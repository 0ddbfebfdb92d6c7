"""The random stream. Each draw is a pure function of the seed, a counter and the shape.

The bits come from Threefry-2x32 (Salmon et al., 2011) written in integer ops, so every backend
draws the same ones.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import math
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import numpy as np

from . import dispatch, dtypes, interop, shapes, tracing
from .decorator import users_part
from .dtypes import FLOAT32, FLOAT64, INT64, UINT32, DType, DTypeLike
from .functions import where
from .ops import composite
from .protocol import Backend
from .shapes import Axes, Shape
from .tensor import Tensor

Key = TypeVar("Key")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Distribution:
    """What `Tensor.random` draws from. `Distribution.Default` is uniform on [0, 1)."""

    kind: str
    first: float
    second: float = 0.0
    bounds: tuple[float, ...] = ()
    Default: ClassVar[Distribution]

    @staticmethod
    def uniform(low: float = 0.0, high: float = 1.0) -> Distribution:
        """Uniform from `low` up to `high`. An integer dtype gets the integers in [low, high)."""
        if interop.is_tracked((low, high)):
            interop.warn_gradient_stops("uniform", "scale and shift a draw from uniform(0, 1)")
        if not -math.inf < low <= high < math.inf:
            raise ValueError(f"uniform: needs finite low <= high, got {low} and {high}")
        return Distribution("uniform", float(low), float(high))

    @staticmethod
    def normal(mean: float = 0.0, std: float = 1.0) -> Distribution:
        """Normal with the given mean and standard deviation."""
        if interop.is_tracked((mean, std)):
            interop.warn_gradient_stops("normal", "scale and shift a draw from normal(0, 1)")
        if not (math.isfinite(mean) and 0 <= std < math.inf):
            raise ValueError(f"normal: needs a finite mean and std >= 0, got {mean} and {std}")
        return Distribution("normal", float(mean), float(std))

    @staticmethod
    def truncated_normal(
        mean: float = 0.0, std: float = 1.0, lower: float = -2.0, upper: float = 2.0
    ) -> Distribution:
        """The part of `normal(mean, std)` from mean + lower·std to mean + upper·std.

        As in JAX, the bounds count standard deviations, and may be infinite.
        """
        if interop.is_tracked((mean, std, lower, upper)):
            interop.warn_gradient_stops("truncated_normal", "scale and shift a standard draw")
        if not (math.isfinite(mean) and 0 <= std < math.inf and lower < upper):
            raise ValueError(
                "truncated_normal: needs a finite mean, std >= 0 and lower < upper, got "
                f"{mean}, {std}, {lower} and {upper}"
            )
        if lower > 36 or upper < -36:  # where probabilities leave the range of float64
            raise ValueError(f"truncated_normal: ({lower}, {upper}) is over 36 deviations out")
        return Distribution(
            "truncated_normal", float(mean), float(std), (float(lower), float(upper))
        )

    @staticmethod
    def bernoulli(p: float = 0.5) -> Distribution:
        """1 with probability `p`, otherwise 0."""
        if not 0 <= p <= 1:
            raise ValueError(f"bernoulli: p must be in [0, 1], got {p}")
        return Distribution("bernoulli", float(p))


Distribution.Default = Distribution.uniform()


class Stream:
    """A seed, a lane that tells ranks and workers apart, and the number of draws so far."""

    def __init__(self, seed: int, lane: str = "", draws: int = 0) -> None:
        self.seed, self.lane, self.draws = seed, lane, draws
        self._lock = threading.Lock()

    def __copy__(self) -> Stream:
        """With a lock of its own, so that a copy which is dropped in a draw blocks nobody."""
        return Stream(self.seed, self.lane, self.draws)

    def next_key(self) -> tuple[float, float]:
        """Two 32-bit words. They are floats because plans take floats as inputs."""
        with self._lock:
            position, self.draws = self.draws, self.draws + 1
        key = hashlib.blake2b(f"{self.seed}/{self.lane}/{position}".encode(), digest_size=8)
        high, low = divmod(int.from_bytes(key.digest(), "little"), 2**32)
        return float(low), float(high)

    def reserve_key(self) -> Stream:
        """Move past the next key, and return a stream that starts with it."""
        with self._lock:
            position, self.draws = self.draws, self.draws + 1
        return Stream(self.seed, self.lane, position)

    def to_tree(self) -> dict[str, Any]:
        return {"kind": "random", "seed": self.seed, "lane": self.lane, "draws": self.draws}

    @staticmethod
    def from_tree(tree: Any) -> Stream:
        fields = {"seed": int, "lane": str, "draws": int}
        if not isinstance(tree, Mapping) or any(type(tree.get(k)) is not fields[k] for k in fields):
            raise ValueError(f"not a state of the random stream: {tree!r}")
        return Stream(tree["seed"], tree["lane"], tree["draws"])


_process_stream = Stream(secrets.randbits(63))
_override: ContextVar[Stream | None] = ContextVar("stream", default=None)


def stream() -> Stream:
    return _override.get() or _process_stream


def call_using(other: Stream, function: Callable[..., Result], *args: Any) -> Result:
    """A call that draws from another stream. No interrupt can leave that one in force, since the
    call has a context of its own. What else it sets there, such as `np.seterr`, ends with it."""
    context = copy_context()
    context.run(_override.set, other)
    return context.run(function, *args)


@contextlib.contextmanager
def using(other: Stream) -> Iterator[None]:
    """Let this thread draw from another stream for a while."""
    token = _override.set(other)
    try:
        yield
    finally:
        _override.reset(token)


@tracing.effect(tracing.nothing)
def seed(value: int) -> None:
    """Start the random stream again from `value`."""
    set_random_state(Stream(shapes.integers("seed", [value])[0], stream().lane).to_tree())


@tracing.refusing
def random_state() -> dict[str, Any]:
    """The position of the random stream, as plain data."""
    return stream().to_tree()


@tracing.refusing
def set_random_state(state: Mapping[str, Any]) -> None:
    """Put the random stream back where `random_state` found it."""
    saved, live = Stream.from_tree(state), stream()
    live.seed, live.lane, live.draws = saved.seed, saved.lane, saved.draws


class KeyLog(threading.local):
    """Lets activation checkpointing note the keys of a forward pass, and use them again."""

    noted: list[Any] | None = None
    replayed: Iterator[Any] | None = None

    @contextlib.contextmanager
    def using(self, noted: list[Any] | None, replayed: Iterator[Any] | None) -> Iterator[None]:
        before = self.noted, self.replayed
        try:
            self.noted, self.replayed = noted, replayed
            yield
        finally:
            self.noted, self.replayed = before


key_log = KeyLog()


def _logged(draw: Callable[..., Key], *args: Any) -> Key:
    key = draw(*args) if key_log.replayed is None else next(key_log.replayed)
    if key_log.noted is not None:
        key_log.noted.append(key)
    return key


def _drawn(effect: Callable[..., Key], *args: Any) -> Key:
    """The effect logs a real key, in a replay too. A trace's own log gets the stand-in."""
    return effect(*args) if tracing.current.capture is None else _logged(effect, *args)


@tracing.effect(lambda: (tracing.a_float(), tracing.a_float()))
def _draw_key() -> tuple[float, float]:
    return _logged(stream().next_key)


def _no_keys(device: Backend, count: int) -> Tensor:
    return device.from_numpy(np.zeros((count, 2)), UINT32)


@tracing.effect(_no_keys)
def _draw_keys(device: Backend, count: int) -> Tensor:
    keys = _logged(lambda: np.array([stream().next_key() for _ in range(count)]))
    return device.from_numpy(keys, UINT32)


def threefry(key: tuple[Tensor, Tensor], low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """The 20 rounds of Threefry-2x32 on uint32 counters."""
    keys = (*key, key[0] ^ key[1] ^ 0x1BD11BDA)
    low, high = low + keys[0], high + keys[1]
    for block in range(1, 6):
        for turn in (13, 15, 26, 6) if block % 2 else (17, 29, 16, 24):
            low = low + high
            high = ((high << turn) | (high >> (32 - turn))) ^ low
        low, high = low + keys[block % 3], high + (keys[(block + 1) % 3] + block)
    return low, high


def _counters(first: Tensor, second: Tensor, shape: Shape) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """The key and the place of each element. Under `vmap` the leading axes have a key each."""
    own = shape[first.ndim :]
    spread = first.shape + (1,) * len(own) if first.ndim else ()
    places = Tensor.arange(math.prod(own), first.backend)._reshape(own)
    return (first._reshape(spread), second._reshape(spread)), places


def _bits(key: tuple[Tensor, Tensor], places: Tensor) -> tuple[Tensor, Tensor]:
    return threefry(key, places.astype(UINT32), (places >> 32).astype(UINT32))


def _unit(low: Tensor, high: Tensor, dtype: DType) -> Tensor:
    """Uniform on [0, 1), with as many bits as `dtype` holds exactly."""
    if dtype == FLOAT64:
        return ((low.astype(INT64) << 21) | (high >> 11)).astype(dtype) * 2.0**-53
    return (low >> 8).astype("int32").astype(dtype) * 2.0**-24


def _sample(
    first: Tensor, second: Tensor, a: float, b: float, kind: str, shape: Shape, dtype: DType
) -> Tensor:
    low, high = _bits(*_counters(first, second, shape))
    if kind == "normal":  # Box-Muller, from 32 bits for the radius and 32 for the angle
        radius = (((low.astype(dtype) + 0.5) * 2.0**-32).log() * -2.0).sqrt()
        return radius * (high.astype(dtype) * (2.0**-31 * math.pi)).cos() * b + a
    unit = _unit(low, high, dtype)
    return unit < a if kind == "bernoulli" else unit * b + a


def _dropout(x: Tensor, first: Tensor, second: Tensor, p: float) -> tuple[Tensor, Tensor]:
    return dropped_out(x, *_counters(first, second, x.shape), p)


def dropped_out(
    x: Tensor, key: tuple[Tensor, Tensor], places: Tensor, p: float
) -> tuple[Tensor, Tensor]:
    """Dropout on the elements at these `places` of a tensor, and which of them it dropped."""
    dropped = _unit(*_bits(key, places), FLOAT32) < p
    return _dropout_backward(x, dropped, p), dropped


def _dropout_backward(grad: Tensor, dropped: Tensor, p: float) -> Tensor:
    return where(dropped, 0.0, grad * (1 / (1 - p) if p < 1 else 0.0))


SAMPLE = composite(_sample)
DROPOUT, DROPOUT_BACKWARD = composite(_dropout), composite(_dropout_backward)


def key_on(backend: Backend, shape: Shape = ()) -> list[Tensor]:
    """The stream's next key, as two uint32 tensors. With a `shape`, so many keys in order."""
    draw = functools.partial(_stream_keys, users_part(backend), shape)
    for level in dict.fromkeys(tracing.current.levels):
        draw = functools.partial(level.key, draw, shape)
    return draw()


def _stream_keys(backend: Backend, shape: Shape) -> list[Tensor]:
    if isinstance(scope := tracing.current.capture, tracing.LoopScope):
        return scope.step_key(shape)
    if not shape:
        return [Tensor.full((), word, backend, UINT32) for word in _drawn(_draw_key)]
    return [x.reshape(shape) for x in _drawn(_draw_keys, backend.base, math.prod(shape)).T]


def draw(size: Axes, distribution: Distribution, backend: Backend, dtype: DTypeLike) -> Tensor:
    backend, shape = dispatch.place("random", backend), shapes.as_shape("random", size)
    if not isinstance(distribution, Distribution):
        raise TypeError(f"random: expected, say, Distribution.normal(0, 1), got {distribution!r}")
    dtype = backend.float_dtype if dtype is None else dtypes.resolve(dtype)
    kind, a, b = distribution.kind, distribution.first, distribution.second
    whole = kind != "bernoulli" and not dtypes.is_float(dtype)
    if whole and (kind != "uniform" or not dtypes.is_integer(dtype)):
        raise TypeError(f"random: a {kind} distribution cannot be drawn as {dtype}")
    if kind == "truncated_normal":
        from ..functions.normal import truncated_normal  # which builds on this package

        return truncated_normal(shape, distribution, backend).astype(dtype)
    if whole:
        a, b = math.ceil(a), math.ceil(b)
        if a == b or not all(end in dtypes.integer_range(dtype) for end in (a, b - 1)):
            raise ValueError(f"random: [{a}, {b}) is empty or does not fit {dtype}")
    spread = float(b - a if kind == "uniform" else b)
    working = FLOAT64 if whole or (dtype == FLOAT64 and kind != "bernoulli") else FLOAT32
    result = dispatch.apply(
        SAMPLE, *key_on(backend), float(a), spread, kind=kind, shape=shape, dtype=working
    )
    result = (result.floor().clip(max=b - 1) if whole else result).astype(dtype)
    if kind == "uniform" and dtypes.is_half(dtype):  # so few bits often round up to the end
        return where(result < b, result, a)
    return result
