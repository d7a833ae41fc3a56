"""The selection of the operator of Q-learning, tabular or linear."""

from typing import Any

from sa_rl.mdp.chain import SamplingChain
from sa_rl.operators.base import ChainOperator
from sa_rl.operators.bellman import QLearningOperator


def build_control_operator(
    chain: SamplingChain, gamma: float, features: Any = None
) -> ChainOperator:
    """Return the operator of Q-learning without a target network.

    Args:
        chain: The chain of samples, which is `task.chain`.
        gamma: The discount factor.
        features: A matrix with one row for each state-action pair, or None for a table.
    """
    if features is None:
        return QLearningOperator(chain, gamma)
    from sa_rl.operators.linear_control import LinearQOperator

    return LinearQOperator(chain, gamma, features)
