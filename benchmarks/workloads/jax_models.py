"""The set `main` in JAX: the whole step under `jit`, with donated buffers and NHWC images."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from .specs import EPSILON, LR, WEIGHT_DECAY, Spec

Params = dict[str, Array]


def linear(p: Params, name: str, x: Array) -> Array:
    return x @ p[f"{name}.weight"] + p[f"{name}.bias"]


def norm(p: Params, name: str, x: Array, axes: Any = -1) -> Array:
    unit = (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True) + 1e-5)
    return unit * p[f"{name}.weight"] + p[f"{name}.bias"]


def conv(p: Params, name: str, x: Array, stride: int = 1) -> Array:
    weight, layouts = p[f"{name}.weight"], ("NHWC", "HWIO", "NHWC")
    padding = [(len(weight) // 2,) * 2] * 2
    return lax.conv_general_dilated(x, weight, (stride, stride), padding, dimension_numbers=layouts)


def mlp(p: Params, x: Array, sizes: tuple[int, ...], prefix: str = "") -> Array:
    for at in range(len(sizes) - 1):
        x = linear(p, f"{prefix}layers.{at}", jax.nn.relu(x) if at else x)
    return x


def cnn(p: Params, x: Array, sizes: tuple[int, ...]) -> Array:
    x, window = x.transpose(0, 2, 3, 1), (1, 2, 2, 1)
    for name in ("convs.0", "convs.1"):
        x = jax.nn.relu(conv(p, name, x) + p[f"{name}.bias"])
        x = lax.reduce_window(x, -jnp.inf, lax.max, window, window, "VALID")
    return mlp(p, x.transpose(0, 3, 1, 2).reshape(len(x), -1), sizes[2:], "head.")


def gpt(p: Params, x: Array, sizes: tuple[int, ...]) -> Array:
    x = p["tokens.weight"][x] + p["places.weight"]
    for name in (f"blocks.{at}" for at in range(sizes[0])):
        parts = jnp.split(linear(p, f"{name}.qkv", norm(p, f"{name}.norm_1", x)), 3, -1)
        heads = [part.reshape(*x.shape[:2], sizes[2], -1) for part in parts]
        attended = jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape)
        x = x + linear(p, f"{name}.mix", attended)
        wide = linear(p, f"{name}.up", norm(p, f"{name}.norm_2", x))
        x = x + linear(p, f"{name}.down", jax.nn.gelu(wide, approximate=False))
    return linear(p, "head", norm(p, "norm", x))


def resnet(p: Params, x: Array, sizes: tuple[int, ...]) -> Array:
    """It keeps no running statistics, which is slightly less work than the others do."""

    def unit(name: str, x: Array, stride: int = 1) -> Array:
        return norm(p, f"{name}.norm", conv(p, f"{name}.conv", x, stride), (0, 1, 2))

    x = jax.nn.relu(unit("stem", x.transpose(0, 2, 3, 1)))
    for at, stride in enumerate((1, 2, 2)):
        y = unit(f"blocks.{at}.second", jax.nn.relu(unit(f"blocks.{at}.first", x, stride)))
        x = jax.nn.relu(y + (unit(f"blocks.{at}.skip", x, 2) if stride == 2 else x))
    return linear(p, "head", x.mean((1, 2)))


def lstm(p: Params, x: Array, sizes: tuple[int, ...]) -> Array:
    def step(state: Any, from_input: Array) -> Any:
        gates = from_input + state[0] @ p["cell.weight_hh_l0"] + p["cell.bias_hh_l0"]
        admit, keep, candidate, emit = jnp.split(gates, 4, -1)
        cell = jax.nn.sigmoid(keep) * state[1] + jax.nn.sigmoid(admit) * jnp.tanh(candidate)
        hidden = jax.nn.sigmoid(emit) * jnp.tanh(cell)
        return (hidden, cell), hidden

    inputs = p["tokens.weight"][x.T] @ p["cell.weight_ih_l0"] + p["cell.bias_ih_l0"]
    _, outputs = lax.scan(step, (jnp.zeros((len(x), sizes[3])),) * 2, inputs)
    return linear(p, "head", outputs.swapaxes(0, 1))


def _own_layout(path: str, array: np.ndarray) -> Array:
    if array.ndim == 4:
        return jnp.array(array.transpose(2, 3, 1, 0))
    return jnp.array(array if path.startswith(("tokens", "places")) else array.T)


def trainer(
    spec: Spec, weights: Mapping[str, np.ndarray], device: str, compiled: bool, precision: str
) -> Callable[..., float]:
    assert precision == "float32", "JAX is a peer only in float32"
    model = {"mlp": mlp, "cnn": cnn, "gpt": gpt, "resnet": resnet, "lstm": lstm}[spec.kind]
    params = {path: _own_layout(path, weights[path]) for path in weights if "running" not in path}
    optim = optax.adamw(LR, eps=EPSILON, weight_decay=WEIGHT_DECAY)
    state = optim.init(params)

    def loss_of(params: Params, x: Array, y: Array) -> Array:
        logits = model(params, x, spec.sizes)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Params, state: Any, x: Array, y: Array) -> Any:
        loss, grads = jax.value_and_grad(loss_of)(params, x, y)
        updates, state = optim.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    def train(x: np.ndarray, y: np.ndarray) -> float:
        nonlocal params, state
        params, state, loss = step(params, state, x, y)
        return float(loss)

    return train
