"""A recurrent attention model (Mnih et al., 2014) on a glimpse env, in one file.

An RNN accumulates the glimpses. REINFORCE trains where it reads, and cross-entropy what it answers.
As in the paper, it always uses its whole budget. Run ``python examples/ram.py --help``.
"""

from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.nn.functional import cross_entropy


@dataclass
class Arguments:
    env_id: str = "attn_env:CueChain-v0"
    """A glimpse env with a choice of position."""
    seed: int = 0
    """Seeds the network and the episodes."""
    updates: int = 1200
    """The number of gradient steps, each on one episode per env."""
    num_envs: int = 256
    """The number of parallel episodes."""
    hidden_size: int = 64
    """The dimension of the recurrent state."""
    learning_rate: float = 5e-3
    """Adam's step size."""
    entropy_weight: float = 0.02
    """The weight of the policy's entropy in the loss."""


class Agent(nn.Module):
    def __init__(self, envs: gym.vector.VectorEnv, hidden_size: int) -> None:
        super().__init__()
        # The action is what to read (a position, and perhaps a modality), stop, and the answer.
        *self.choice_counts, _, class_count = envs.single_action_space.nvec.tolist()
        (observation_size,) = envs.single_observation_space.shape
        self.encoder = nn.Sequential(nn.Linear(observation_size, hidden_size), nn.ReLU())
        self.cell = nn.RNNCell(hidden_size, hidden_size, nonlinearity="relu")
        self.actor = nn.Linear(hidden_size, sum(self.choice_counts))
        self.critic = nn.Linear(hidden_size, 1)
        self.classifier = nn.Linear(hidden_size, class_count)

    def forward(self, observations: np.ndarray, state: Tensor | None) -> Tensor:
        return self.cell(self.encoder(torch.from_numpy(observations)), state)


def run_episodes(
    agent: Agent, envs: gym.vector.VectorEnv, entropy_weight: float
) -> tuple[Tensor, dict[str, float]]:
    """Run one episode per env; return the loss, and the mean accuracy and return."""
    observations, _ = envs.reset()
    state, steps, returns = agent(observations, None), [], np.zeros(envs.num_envs)
    actions = np.zeros(envs.action_space.shape, np.int64)
    for _ in range(envs.core.rules.max_glimpses):
        heads = [Categorical(logits=x) for x in agent.actor(state).split(agent.choice_counts, 1)]
        choices = [head.sample() for head in heads]
        log_probability = sum(map(Categorical.log_prob, heads, choices, strict=True))
        entropy = sum(head.entropy() for head in heads)
        steps.append((log_probability, entropy, agent.critic(state.detach())[:, 0]))
        actions[:, :-2] = torch.stack(choices, dim=1).numpy()
        observations, rewards, *_ = envs.step(actions)
        state, returns = agent(observations, state), returns + rewards

    logits = agent.classifier(state)
    actions[:, -2], actions[:, -1] = 1, logits.argmax(1).numpy()
    _, rewards, _, _, info = envs.step(actions)  # Only this last info has the label.
    labels, accuracy = torch.from_numpy(info["label"]), info["is_success"].mean()

    # The true class's probability replaces the 0 or 1 of the answer, for a lower variance.
    losses = cross_entropy(logits, labels, reduction="none")
    expected_returns = torch.from_numpy(returns).float() + torch.exp(-losses.detach())
    log_probabilities, entropies, values = map(torch.stack, zip(*steps, strict=True))
    advantages = expected_returns - values
    loss = losses.mean() + advantages.square().mean()
    loss -= (log_probabilities * advantages.detach() + entropy_weight * entropies).sum(0).mean()
    return loss, {"accuracy": accuracy, "return": (returns + rewards).mean()}


def train_agent(arguments: Arguments) -> dict[str, float]:
    """Train, and return the mean accuracy and return on held-out recordings."""
    torch.manual_seed(arguments.seed)
    envs = gym.make_vec(arguments.env_id, arguments.num_envs)
    envs.reset(seed=arguments.seed)
    agent = Agent(envs, arguments.hidden_size)
    optimizer = torch.optim.Adam(agent.parameters(), arguments.learning_rate)
    for update in range(1, arguments.updates + 1):
        loss, scores = run_episodes(agent, envs, arguments.entropy_weight)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if update % 100 == 0:
            print(f"update {update}: training return {scores['return']:.3f}")

    held_out = gym.make_vec(arguments.env_id, 2048, split="held-out")
    held_out.reset(seed=arguments.seed)
    with torch.no_grad():
        return run_episodes(agent, held_out, 0)[1]


if __name__ == "__main__":
    scores = train_agent(tyro.cli(Arguments))
    print(f"held out: accuracy {scores['accuracy']:.3f}, return {scores['return']:.3f}")
