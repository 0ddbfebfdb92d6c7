"""Proximal policy optimization (Schulman et al., 2017) on a cart-pole that is made of tensors."""

import argparse

import ruda
from ruda import Autodiff, Distribution, Module, NumpyBackend, Tensor, nn
from ruda.optim import Adam, GradientsParams

CARTS, HORIZON, DISCOUNT, SMOOTHING, CLIP = 32, 128, 0.99, 0.95, 0.2


def start(backend):
    return Tensor.random(4, Distribution.uniform(-0.05, 0.05), backend)


def advance(state, action):
    """One cart, 0.02 s later, and whether it has failed (Barto et al., 1983). It then restarts."""
    _, speed, angle, spin = state
    push = (action * 20.0 - 10.0 + 0.05 * spin**2 * angle.sin()) / 1.1
    turn = (9.8 * angle.sin() - angle.cos() * push) / (0.5 * (4 / 3 - angle.cos() ** 2 / 11))
    state = state + 0.02 * ruda.stack([speed, push - turn * angle.cos() / 22, spin, turn])
    failed = (state[0].abs() > 2.4) | (state[2].abs() > 0.21)
    return ruda.where(failed, start(state.backend), state), failed


class Agent(Module):
    def __init__(self, backend):
        self.policy, self.critic = (
            nn.Sequential(
                nn.Linear(4, 64, backend=backend), nn.tanh, nn.Linear(64, n, backend=backend)
            )
            for n in (2, 1)
        )

    def log_chance(self, states, actions):
        return -nn.cross_entropy(self.policy(states), actions, reduction="none")

    def value(self, states):
        return self.critic(states)[..., 0] * 10


@ruda.compile
def play(agent, states):
    """The last states, and what happened in each step, as [HORIZON, CARTS, ...]."""

    def step(states, _):
        actions = ruda.categorical(agent.policy(states))
        following, failed = ruda.vmap(advance)(states, actions)
        return following, (states, actions, failed)

    def look_back(later, now):
        (later_value, later_advantage), (value, failed) = later, now
        future = DISCOUNT * (later_value + SMOOTHING * later_advantage)
        advantage = 1.0 + ruda.where(failed, 0.0, future) - value
        return (value, advantage), advantage

    last, (states, actions, failed) = ruda.scan(
        step, states, Tensor.arange(HORIZON, states.backend)
    )
    values, end = agent.value(states), agent.value(last)
    advantages = ruda.scan(look_back, (end, end * 0), (values, failed), reverse=True)[1]
    batch = states, actions, agent.log_chance(states, actions), advantages, values + advantages
    return last, batch, failed.sum()


@ruda.compile
def improve(agent, optim, states, actions, old_log_chances, advantages, returns):
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    ratio = (agent.log_chance(states, actions) - old_log_chances).exp()
    gain = ruda.minimum(ratio * advantages, ratio.clip(1 - CLIP, 1 + CLIP) * advantages).mean()
    loss = nn.mse_loss(agent.value(states), returns) / 100 - gain
    return optim.step(0.01, agent, GradientsParams.from_grads(loss.backward(), agent))


def main(rounds):
    ruda.seed(0)
    device = NumpyBackend()
    agent, optim, lives = Agent(Autodiff(device)), Adam().init(), []
    states = ruda.stack([start(device) for _ in range(CARTS)])
    for number in range(rounds):
        states, batch, failures = play(agent.valid(), states)
        for _ in range(8):
            agent = improve(agent, optim, *batch)
        lives.append(CARTS * HORIZON / max(failures.item(), 1))
        print(f"round {number}: {lives[-1]:.0f} steps for each failure")
    return lives


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    main(parser.parse_args().rounds)
