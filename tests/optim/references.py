"""Oracles for the update rules. Each maps (rule, lr, start, gradients) to the final weights."""

import dataclasses
import functools

import numpy as np

from tests.oracles import recorded
from tests.recording import optional

_TORCH_NAMES = {"Sgd": "SGD", "AdaGrad": "Adagrad", "RmsProp": "RMSprop"}


def with_torch(rule, lr, start, sequence, tolerance=None):
    torch = optional("torch")
    final = recorded(torch, lambda: _in_torch(torch, rule, lr, start, sequence), tolerance)
    return dict(zip(start, final))


def _in_torch(torch, rule, lr, start, sequence):
    name, settings = type(rule).__name__, dataclasses.asdict(rule)
    settings.pop("cautious_weight_decay", None)
    if "beta_1" in settings:
        settings["betas"] = settings.pop("beta_1"), settings.pop("beta_2")
    if "epsilon" in settings:
        settings["eps"] = settings.pop("epsilon")
    if name == "Adafactor":
        settings["eps"] = settings.pop("epsilon_1"), settings.pop("epsilon_2")
        settings["beta2_decay"] = settings.pop("beta_2_decay")
    if name == "Muon":
        assert settings.pop("dampening") == 0
        settings["adjust_lr_fn"] = settings.pop("adjust_lr")
    params = {path: torch.tensor(value, requires_grad=True) for path, value in start.items()}
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)  # the dtype of its counts and of NAdam's product
    try:
        optim = getattr(torch.optim, _TORCH_NAMES.get(name, name))(params.values(), lr, **settings)
        for grads in sequence:
            for path, grad in grads.items():
                params[path].grad = torch.tensor(grad)
            optim.step()
    finally:
        torch.set_default_dtype(default)
    return [value.detach() for value in params.values()]


def with_optax(rule, lr, start, sequence):
    if type(rule).__name__ == "Lookahead":
        around = rule.sync_period, rule.slow_step_size
        return run_optax(
            _optax_name(rule.rule), lr, start, sequence, around, **_optax_settings(rule.rule)
        )
    return run_optax(_optax_name(rule), lr, start, sequence, **_optax_settings(rule))


def _optax_name(rule):
    name = type(rule).__name__.lower()
    return "schedule_free_adamw" if name == "schedulefreeadamw" else name


def _optax_settings(rule):
    names = {"beta_1": "b1", "beta_2": "b2", "beta_3": "b3", "epsilon": "eps"}
    settings = {names.get(key, key): value for key, value in dataclasses.asdict(rule).items()}
    assert not settings.pop("warmup_steps", 0)
    return settings


def run_optax(name, lr, start, sequence, lookahead=None, **settings):
    optax = optional("optax")
    final = recorded(
        optax, lambda: _in_optax(optax, name, lr, start, sequence, lookahead, settings)
    )
    return dict(zip(start, final))


def _in_optax(optax, name, lr, start, sequence, lookahead, settings):
    import jax

    with jax.enable_x64(True):
        optim = (getattr(optax, name, None) or getattr(optax.contrib, name))(lr, **settings)
        params = jax.tree.map(jax.numpy.asarray, start)
        if lookahead:
            optim, params = (
                optax.lookahead(optim, *lookahead),
                optax.LookaheadParams(params, params),
            )
        state, update = optim.init(params), jax.jit(optim.update)
        for grads in sequence:
            changes, state = update(grads, state, params)
            params = jax.tree.map(
                lambda x, change: np.asarray(x) + np.asarray(change), params, changes
            )
    return [(params.fast if lookahead else params)[path] for path in start]


def with_numpy(rule, lr, start, sequence):
    formula = {"AdamW": _adamw, "Adan": _adan, "Muon": _muon, "Sgd": _nesterov, "Soap": _soap}
    formula |= {"AdEMAMix": _ademamix, "ScheduleFreeAdamW": lambda *x: schedule_free(*x)[0]}
    return {
        path: formula[type(rule).__name__](rule, lr, value, [grads[path] for grads in sequence])
        for path, value in start.items()
    }


def _soap(rule, lr, p, gradients):
    """Algorithm 3 of the paper on the flattened tensor, whose basis is a Kronecker product."""
    shape, beta = p.shape, rule.beta_2 if rule.shampoo_beta is None else rule.shampoo_beta
    is_rotated = p.ndim > 1 or rule.precondition_1d
    axes = [at for at, size in enumerate(shape) if is_rotated and size <= rule.max_precond_dim]

    def gram(g, at):
        rows = np.moveaxis(g, at, 0).reshape(shape[at], -1)
        return rows @ rows.T

    sides = {at: (1 - beta) * gram(gradients[0], at) for at in axes}
    bases = [np.linalg.svd(sides[at])[0] if at in axes else np.eye(n) for at, n in enumerate(shape)]
    p, m, v = p.ravel(), 0, 0
    for t, g in enumerate(gradients[1:], 1):
        q = functools.reduce(np.kron, bases, np.eye(1))
        m = rule.beta_1 * m + (1 - rule.beta_1) * g.ravel()
        v = rule.beta_2 * v + (1 - rule.beta_2) * (q.T @ g.ravel()) ** 2
        n = q.T @ m / (1 - rule.beta_1**t) / (np.sqrt(v / (1 - rule.beta_2**t)) + rule.epsilon)
        p = p - lr * (q @ n + rule.weight_decay * p)
        for at in axes:
            sides[at] = beta * sides[at] + (1 - beta) * gram(g, at)
            if t % rule.precondition_frequency == 0:
                order = np.argsort(-np.diag(bases[at].T @ sides[at] @ bases[at]))
                bases[at] = np.linalg.qr(sides[at] @ bases[at][:, order])[0]
                v = np.take(v.reshape(shape), order, at).ravel()
    return p.reshape(shape)


def _nesterov(rule, lr, p, gradients):
    v = None
    for t, g in enumerate(gradients, 1):
        v = g if t == 1 else rule.momentum * v + (1 - rule.dampening) * g
        p = p - lr * (g + rule.momentum * v)
    return p


def _adamw(rule, lr, p, gradients):
    m = v = 0
    for t, g in enumerate(gradients, 1):
        m = rule.beta_1 * m + (1 - rule.beta_1) * g
        v = rule.beta_2 * v + (1 - rule.beta_2) * g**2
        change = m / (1 - rule.beta_1**t) / (np.sqrt(v / (1 - rule.beta_2**t)) + rule.epsilon)
        decays = (p >= 0) == (m >= 0) if rule.cautious_weight_decay else True
        p = p - lr * (change + rule.weight_decay * p * decays)
    return p


def _adan(rule, lr, p, gradients):
    b1, b2, b3, decay = rule.beta_1, rule.beta_2, rule.beta_3, lr * rule.weight_decay
    m = d = n = 0
    for t, (g, previous) in enumerate(zip(gradients, gradients[:1] + gradients), 1):
        m = b1 * m + (1 - b1) * g
        d = b2 * d + (1 - b2) * (g - previous)
        n = b3 * n + (1 - b3) * (g + b2 * (g - previous)) ** 2
        u = (m / (1 - b1**t) + b2 * d / (1 - b2**t)) / (np.sqrt(n / (1 - b3**t)) + rule.epsilon)
        p = p * (1 - decay) - lr * u if rule.no_prox else (p - lr * u) / (1 + decay)
    return p


def _ademamix(rule, lr, p, gradients):
    """With the schedulers of the paper's section 3."""
    b1, b2, b3, m, slow, v = rule.beta_1, rule.beta_2, rule.beta_3, 0, 0, 0
    for t, g in enumerate(gradients, 1):
        done = min(t / rule.warmup_steps, 1) if rule.warmup_steps else 1
        now = np.exp(np.log(b1) * np.log(b3) / ((1 - done) * np.log(b3) + done * np.log(b1)))
        m, v, slow = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g**2, now * slow + (1 - now) * g
        top = m / (1 - b1**t) + done * rule.alpha * slow
        p = p - lr * (top / (np.sqrt(v / (1 - b2**t)) + rule.epsilon) + rule.weight_decay * p)
    return p


def schedule_free(rule, rates, p, gradients):
    """y and x, as in the paper's three sequences. `rates` is one rate, or one for each step."""
    x = y = z = p
    v = total = largest = 0
    for t, (g, lr) in enumerate(zip(gradients, np.broadcast_to(rates, len(gradients))), 1):
        lr = lr * min(1, t / max(rule.warmup_steps, 1))
        v, largest = rule.beta_2 * v + (1 - rule.beta_2) * g**2, max(largest, lr)
        z = z - lr * (
            g / (np.sqrt(v / (1 - rule.beta_2**t)) + rule.epsilon) + rule.weight_decay * y
        )
        total += largest**rule.weight_lr_power
        x = x + (z - x) * (largest**rule.weight_lr_power / total if total else 0)
        y = rule.beta_1 * x + (1 - rule.beta_1) * z
    return y, x


def _muon(rule, lr, p, gradients):
    """The iteration is a polynomial in the singular values, so this applies it to those."""
    (rows, columns), (a, b, c), v = p.shape, rule.ns_coefficients, 0
    ratio = {
        "original": max(1, rows / columns) ** 0.5,
        "original_transposed": max(1, columns / rows) ** 0.5,
        "match_rms_adamw": 0.2 * max(rows, columns) ** 0.5,
    }[rule.adjust_lr]
    for t, g in enumerate(gradients):
        v = rule.momentum * v + g * (1 - rule.dampening if t else 1)
        u = g + rule.momentum * v if rule.nesterov else v
        left, s, right = np.linalg.svd(u / max(np.linalg.norm(u), rule.epsilon), False)
        for _ in range(rule.ns_steps):
            s = a * s + b * s**3 + c * s**5
        p = p * (1 - lr * rule.weight_decay) - lr * ratio * (left * s) @ right
    return p
