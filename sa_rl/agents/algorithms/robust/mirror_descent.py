"""Robust policy mirror descent. Robust TD estimates Q, and after each round the actor sets

π(a|s) ∝ π(a|s) exp(η Q(s, a)),    η ← growth · η
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from sa_rl._jit import kernel
from sa_rl._util.stored_keys import declare_stored_keys
from sa_rl._util.types import Floats
from sa_rl._util.validation import validate_integer, validate_range
from sa_rl.agents.agent import Agent
from sa_rl.agents.algorithms.robust.update import INVALID_TIMESTAMP, RobustParams, build_robust_rule
from sa_rl.agents.algorithms.robust.values import RobustAlgorithm
from sa_rl.engine.update.estimate import EstimateState, legal_value
from sa_rl.engine.update.step import Step
from sa_rl.mdp.policies import build_uniform_policy
from sa_rl.training.algorithm import Rule, Task

_UPDATES, _ETA = range(2)
_MAX_ETA = 1e100  # The policy is numerically deterministic far below this value.
_UPDATES_PER_PAIR = 20


class MirrorDescentParams(NamedTuple):
    critic: RobustParams
    period: int
    growth: float


@declare_stored_keys(critic="critic", scores="scores", progress="progress")
class MirrorDescentMemory(NamedTuple):
    critic: Any
    scores: Floats
    """log π divided by the next η, which stays bounded while η grows."""
    progress: Floats
    """The number of critic updates in this round, and the next η."""


@kernel
def _improve_policy(
    params: MirrorDescentParams, estimate: EstimateState, memory: MirrorDescentMemory
) -> None:
    policy, scores, eta = memory.critic.policy, memory.scores, memory.progress[_ETA]
    for state in range(len(scores)):
        max_score, total = -math.inf, 0.0
        for action in range(estimate.n_actions):
            scores[state, action] += legal_value(estimate, state * estimate.n_actions + action)
            max_score = max(max_score, scores[state, action])
        if max_score > -math.inf:
            for action in range(estimate.n_actions):
                policy[state, action] = math.exp(eta * (scores[state, action] - max_score))
                scores[state, action] = (scores[state, action] - max_score) / params.growth
                total += policy[state, action]
            for action in range(estimate.n_actions):
                policy[state, action] /= total
    memory.progress[_ETA] = min(eta * params.growth, _MAX_ETA)
    memory.critic.timestamp[0] = INVALID_TIMESTAMP


@cache
def _build_mirror_descent_update(update_critic: Callable[..., None]) -> Callable[..., None]:
    @kernel
    def update_mirror_descent(
        params: MirrorDescentParams,
        estimate: EstimateState,
        memory: MirrorDescentMemory,
        step: Step,
    ) -> None:
        update_critic(params.critic, estimate, memory.critic, step)
        memory.progress[_UPDATES] += step.opens
        if memory.progress[_UPDATES] == params.period:
            memory.progress[_UPDATES] = 0.0
            _improve_policy(params, estimate, memory)

    return update_mirror_descent


@dataclass(frozen=True)
class RobustPolicyMirrorDescentAlgorithm(RobustAlgorithm):
    """The settings, update and operator of `RobustPolicyMirrorDescent`."""

    eta: float = 1.0
    growth: float = 1.1
    improve_every: int | None = None

    control = True
    supports_federation = False

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_range("eta", self.eta, 0, _MAX_ETA, exclusive=True)
        validate_range("growth", self.growth, 1, _MAX_ETA)
        if self.improve_every is not None:
            validate_integer("improve_every", self.improve_every)

    def rule(self, task: Task, estimate: EstimateState) -> Rule:
        self.validate_discount(task)
        policy = build_uniform_policy(task.legal)
        critic = build_robust_rule(task, self.uncertainty, self.max_level, True, policy)
        period = int(self.improve_every or _UPDATES_PER_PAIR * policy.size)
        params = MirrorDescentParams(critic.params, period, float(self.growth))
        memory = MirrorDescentMemory(
            critic.memory, np.zeros(policy.shape), np.array([0.0, self.eta])
        )
        return Rule(_build_mirror_descent_update(critic.update), params, memory)

    def get_policies(self, memory: MirrorDescentMemory) -> Floats:
        return memory.critic.policy

    def get_bound_unavailable_reason(self, task: Task) -> str | None:
        return (
            "The policy and its critic run on two time scales, for which no bound is "
            "implemented. errors() is the distance to the robust Q*. Use RobustQLearning for a "
            "bound on it."
        )


class RobustPolicyMirrorDescent(Agent):
    """Policy mirror descent against the worst-case model, with robust TD as its critic.

    It accepts the keywords of `Agent` and the settings below.

    Args:
        uncertainty: The set around each transition distribution. It is required. `Contamination`
            runs on one trajectory. The other sets require `sampling="iid"` or `"synchronous"`.
        max_level: The maximum level of the multilevel estimator that those other sets use. The bias
            is that of 2^(max_level + 1) samples per target. The default is 16.
        eta: η, the initial stepsize of the policy. The default is 1.
        growth: The factor by which each policy update multiplies η. The default is 1.1.
        improve_every: The number of critic updates between policy updates. The default is 20 for
            each state-action pair.

    Raises:
        TypeError: If `uncertainty` is not an uncertainty set.
        ValueError: If `gamma` is 1, if `sampling` does not suit the set, or if the behavior does
            not visit every state that the adversary can select.
    """

    algorithm_type = RobustPolicyMirrorDescentAlgorithm
