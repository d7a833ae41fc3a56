"""Files that a user might write, for the tests of experiments and of the command line."""

import textwrap
from pathlib import Path

import numpy as np

GARNET = """
[environments.garnet]
env = "sa_rl/Garnet-v0"
options = { n_states = 10, n_actions = 4, branching = 3, seed = 1 }
"""

CORRIDOR = '''
import gymnasium as gym


class Corridor(gym.Env):
    """Stay for nothing, or step right and be paid at the far end."""

    def __init__(self, length=3, prize=1.0, model=True):
        print("building a corridor")
        self.observation_space = gym.spaces.Discrete(length)
        self.action_space = gym.spaces.Discrete(2)
        self.length, self.prize = length, prize
        if model:
            self.initial_state_distrib = [1.0] + [0.0] * (length - 1)
            self.P = {s: {a: [(1.0, *self.move(s, a))] for a in (0, 1)} for s in range(length)}

    def move(self, state, action):
        ends = bool(state + action == self.length)
        return min(state + action, self.length - 1), self.prize * ends, ends

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return 0, {}

    def step(self, action):
        self.state, reward, ends = self.move(self.state, int(action))
        return self.state, reward, ends, False, {}
'''

SCALED_Q = """
from dataclasses import dataclass

from sa_rl import kernel
from sa_rl.agents import Algorithm, Rule
from sa_rl.engine.update.estimate import add, best, value


@kernel
def update(params, estimate, memory, step):
    gamma, scale = params
    future = 0.0 if step.terminated else best(estimate, step.next_state)
    add(estimate, step.pair, scale * step.reward + gamma * future - value(estimate, step.pair))


@dataclass(frozen=True)
class ScaledQ(Algorithm):
    scale: float = 1.0
    control = True

    def rule(self, task, estimate):
        return Rule(update, (task.gamma, float(self.scale)))


def get_max_value(agent):
    return agent.all_values.max(axis=(1, 2))
"""

# At gamma = 0.5 the best is to alternate: V(10) = 2 + V(20)/2 = 6, and V(20) = 5 + V(10)/2 = 8.
LABELLED_CSV = """idstatefrom,idaction,idstateto,probability,reward
10,7,10,1,1
10,9,20,1,2
20,9,10,1,5
"""


def write_file(directory: Path, name: str, text: str) -> Path:
    path = directory / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text), encoding="utf-8")
    return path


def assert_results_equal(first, second) -> None:
    """Assert that two comparisons are bitwise equal, except for their timings."""
    assert list(first) == list(second)
    for label, result in first.items():
        other = second[label]
        assert (result.status, other.status) == ("finished", "finished"), other.traceback
        assert result.curves.keys() == other.curves.keys()
        assert result.history.keys() == other.history.keys()
        for tag, runs in result.curves.items():
            np.testing.assert_array_equal(runs, other.curves[tag])
        for tag, column in result.history.items():
            if not tag.startswith("time/"):
                np.testing.assert_array_equal(column, other.history[tag], err_msg=tag)
