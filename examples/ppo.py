"""PPO on CartPole. `build_state` has the environments saved, so a resume is exact.

pip install gymnasium
python train.py --recipe examples/ppo.py --train.batch_size 1 --train.epochs 1 --log.every 5
"""

from typing import Any

import gymnasium as gym
import torch
from torch import Tensor, nn
from torch.distributions import Categorical


class CartPoles:
    """Environments that run side by side, with all that their future depends on as their state."""

    def __init__(self, count: int) -> None:
        self.envs: Any = gym.make_vec("CartPole-v1", count, "vector_entry_point")
        self.envs.reset(seed=torch.initial_seed())

    def state_dict(self) -> dict[str, Any]:
        arrays = {name: getattr(self.envs, name) for name in ("state", "steps", "prev_done")}
        return {"arrays": arrays, "generator": self.envs.np_random.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self.envs).update(state["arrays"])
        self.envs.np_random.bit_generator.state = state["generator"]


def build_data(rollouts: int = 60) -> dict[str, Tensor]:
    return {"train": torch.arange(rollouts)}  # It only counts the steps.


def build_model(width: int = 64) -> nn.Module:  # It gives two logits and a value.
    layers = nn.Linear(4, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(width, 3))


def build_state(model: nn.Module) -> dict[str, Any]:
    return {"poles": CartPoles(16), "lengths": []}


def compute_loss(model: nn.Module, batch: list[Tensor]) -> Tensor:
    seen, action, old_log_prob, advantage, target = batch
    output = model(seen)
    ratio = (Categorical(logits=output[:, :2]).log_prob(action) - old_log_prob).exp()
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
    return nn.functional.mse_loss(output[:, 2], target) - gain.mean()


@torch.no_grad()
def play(model: nn.Module, state: dict[str, Any], steps: int = 64) -> list[Tensor]:
    """Act for some steps, and return the transitions as `compute_loss` takes them."""
    envs, rows = state["poles"].envs, []
    as_tensor = next(model.parameters()).new_tensor
    for _ in range(steps):
        seen, is_live = as_tensor(envs.state.T), as_tensor(~envs.prev_done)  # Else it is reset.
        output = model(seen)
        policy = Categorical(logits=output[:, :2])
        action = policy.sample()
        after, reward, fell, timed_out, _ = envs.step(action.cpu().numpy())
        state["lengths"] = (state["lengths"] + envs.steps[fell | timed_out].tolist())[-20:]
        target = as_tensor(0.02 * reward) + as_tensor(0.98 * ~fell) * model(as_tensor(after))[:, 2]
        rows.append([seen, action, policy.log_prob(action), output[:, 2], target, is_live])
    seen, action, log_prob, value, target, is_live = map(torch.stack, zip(*rows, strict=True))
    advantage = (target - value) * is_live
    for step in reversed(range(steps - 1)):  # Generalized advantage estimation.
        advantage[step] += 0.98 * 0.9 * is_live[step] * advantage[step + 1]
    return [each[is_live > 0] for each in (seen, action, log_prob, advantage, advantage + value)]


def train_step(model: nn.Module, batch: Tensor, optimizer: Any, state: dict[str, Any]) -> Any:
    rollout = play(model, state)
    for _ in range(8):
        for rows in torch.randperm(len(rollout[0])).chunk(4):
            loss = compute_loss(model, [column[rows] for column in rollout])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return {"loss": loss, "episode_length": sum(state["lengths"]) / max(len(state["lengths"]), 1)}
