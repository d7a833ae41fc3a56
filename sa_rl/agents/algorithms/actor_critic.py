"""Tabular natural actor-critic. After each round of critic updates the actor sets

    π(a|s) ∝ π(a|s) exp(η Q(s, a))

The critic is any algorithm that evaluates a policy. Its update runs unchanged, on a policy table
that the actor overwrites between rounds. If the critic estimates state values, the mean TD error of
a pair over the round, which estimates its advantage, replaces Q.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

import sa_rl.agents
from sa_rl._jit import kernel
from sa_rl._util.stored_keys import declare_stored_keys
from sa_rl._util.types import Bools, Floats, Ints
from sa_rl._util.validation import format_suggestion, validate_integer, validate_range
from sa_rl.agents.agent import Agent
from sa_rl.agents.algorithms.off_policy import RetraceAlgorithm
from sa_rl.agents.algorithms.td import compute_td_error
from sa_rl.engine.update.estimate import EstimateState, value
from sa_rl.engine.update.exploration import create_table_behavior
from sa_rl.engine.update.step import Step
from sa_rl.mdp.policies import build_uniform_policy
from sa_rl.mdp.sampling_mode import SamplingMode
from sa_rl.sa.operator import Operator
from sa_rl.sa.stepsizes import Stepsize
from sa_rl.training.algorithm import Algorithm, Rule, Task


class ActorCriticParams(NamedTuple):
    critic: Any
    gamma: float
    actor_stepsize: float
    period: int
    exploration: float
    legal: Bools


@declare_stored_keys(
    critic="critic",
    logits="logits",
    policy="policy",
    critic_policy="evaluated",
    td_errors="td_errors",
    steps_in_round="steps_in_round",
)
class ActorCriticMemory(NamedTuple):
    critic: Any
    logits: Floats
    policy: Floats
    critic_policy: Floats
    """The policy that the critic evaluates: the actor's policy mixed with the uniform one."""
    td_errors: Floats | None
    """The sum and count of each pair's TD errors in this round, if the critic estimates V."""
    steps_in_round: Ints


@kernel
def _accumulate_td_error(
    td_errors: Floats | None, gamma: float, estimate: EstimateState, step: Step
) -> None:
    if td_errors is not None:
        td_errors[step.pair, 0] += compute_td_error(gamma, estimate, step)
        td_errors[step.pair, 1] += 1.0


@kernel
def _pop_action_score(td_errors: Floats | None, estimate: EstimateState, pair: int) -> float:
    """Return the action value of `pair`, or return and reset its mean TD error."""
    if td_errors is None:
        return value(estimate, pair)
    mean = td_errors[pair, 0] / max(td_errors[pair, 1], 1.0)
    td_errors[pair, 0], td_errors[pair, 1] = 0.0, 0.0
    return mean


@kernel
def _improve_policy(
    params: ActorCriticParams, estimate: EstimateState, memory: ActorCriticMemory, state: int
) -> None:
    logits, legal, n_actions = memory.logits[state], params.legal[state], estimate.n_actions
    max_logit, total, legal_count = -math.inf, 0.0, 0
    for action in range(n_actions):
        if legal[action]:
            score = _pop_action_score(memory.td_errors, estimate, state * n_actions + action)
            logits[action] += params.actor_stepsize * score
            max_logit = max(max_logit, logits[action])
            legal_count += 1
    for action in range(n_actions):
        if legal[action]:
            logits[action] -= max_logit
            total += math.exp(logits[action])
    for action in range(n_actions):
        if legal[action]:
            probability = memory.policy[state, action] = math.exp(logits[action]) / total
            memory.critic_policy[state, action] = probability + params.exploration * (
                1 / legal_count - probability
            )


@cache
def build_actor_critic_update(update_critic: Callable[..., None]) -> Callable[..., None]:
    @kernel
    def update_actor_critic(
        params: ActorCriticParams, estimate: EstimateState, memory: ActorCriticMemory, step: Step
    ) -> None:
        _accumulate_td_error(memory.td_errors, params.gamma, estimate, step)
        update_critic(params.critic, estimate, memory.critic, step)
        memory.steps_in_round[0] += 1
        if memory.steps_in_round[0] == params.period:
            memory.steps_in_round[0] = 0
            for state in range(len(memory.logits)):
                _improve_policy(params, estimate, memory, state)

    return update_actor_critic


@dataclass(frozen=True)
class NaturalActorCriticAlgorithm(Algorithm):
    """The settings, update and operator of `NaturalActorCritic`."""

    critic: Any = field(default_factory=RetraceAlgorithm)
    actor_stepsize: float | None = None
    update_every: int | None = None
    exploration: float = 0.05

    control = True
    supports_federation = False
    takes_features = False
    sampling_modes = (SamplingMode.TRAJECTORY,)

    def __post_init__(self) -> None:
        object.__setattr__(self, "critic", _resolve_critic(self.critic))
        validate_range("exploration", self.exploration, 0, 1)
        if self.actor_stepsize is not None:
            validate_range("actor_stepsize", self.actor_stepsize, 0, math.inf, exclusive=True)
        if self.update_every is not None:
            validate_integer("update_every", self.update_every)

    @property
    def estimates_action_values(self) -> bool:  # type: ignore[override]
        return self.critic.estimates_action_values

    @property
    def uses_trace(self) -> bool:  # type: ignore[override]
        return self.critic.uses_trace

    @property
    def uses_importance_ratio(self) -> bool:  # type: ignore[override]
        return self.critic.uses_importance_ratio

    def rule(self, task: Task, estimate: EstimateState) -> Rule:
        if task.masks_unknown:
            raise ValueError(
                "NaturalActorCritic requires the legal actions of every state in advance. Pass "
                "them as action_mask=, an (S, A) array."
            )
        policy, is_on_policy = build_uniform_policy(task.legal), self.critic.on_policy
        if is_on_policy and not np.array_equal(policy, task.behavior):  # type: ignore[arg-type]
            raise ValueError(
                "With an on-policy critic the actor's policy selects the actions, so behavior "
                "cannot be set. Omit behavior."
            )
        critic_policy = policy.copy()
        behavior = critic_policy if is_on_policy else task.behavior
        critic = self.critic.rule(replace(task, policy=critic_policy, behavior=behavior), estimate)
        min_reward, max_reward = task.reward_range or (0.0, 1.0)
        params = ActorCriticParams(
            critic.params,
            task.gamma,
            float(self.actor_stepsize or 1 / (max(max_reward, 0) - min(min_reward, 0) or 1)),
            int(self.update_every or max(1000, 10 * policy.size)),
            float(self.exploration * is_on_policy),
            task.legal,
        )
        td_errors = None if self.estimates_action_values else np.zeros((policy.size, 2))
        logits, steps = np.zeros_like(policy), np.zeros(1, np.int64)
        memory = ActorCriticMemory(critic.memory, logits, policy, critic_policy, td_errors, steps)
        explorer = create_table_behavior(critic_policy) if is_on_policy else None
        return Rule(build_actor_critic_update(critic.update), params, memory, explorer)

    def compute_default_stepsize(self, task: Task) -> Stepsize:
        # The policy becomes deterministic, which is the worst case for importance ratios.
        deterministic_policy = np.eye(task.n_actions)[task.legal.argmax(axis=1)]
        # The horizon is that of the optimal policy, whose targets may be free of noise while
        # those of the actor's stochastic policies are not.
        horizon = task.effective_horizon and min(
            task.effective_horizon, 1 / (1 - task.gamma or 0.01)
        )
        return self.critic.compute_default_stepsize(
            replace(task, policy=deterministic_policy, effective_horizon=horizon)
        )

    def get_policies(self, memory: ActorCriticMemory) -> Floats:
        return memory.policy

    def operator(self, task: Task) -> Operator:
        from sa_rl.operators.control import build_control_operator
        from sa_rl.operators.optimal_values import OptimalStateValues

        if self.estimates_action_values:
            return build_control_operator(task.chain, task.gamma)
        return OptimalStateValues(task.chain, task.gamma)

    def get_bound_unavailable_reason(self, task: Task) -> str | None:
        return (
            "The actor and the critic run on two time scales, for which no finite-time bound is "
            "implemented. errors() is the critic's distance to the optimal values. Use certify()."
        )

    def has_exact_fixed_point(self, task: Task) -> bool:
        return True

    def restrict_actor(
        self, memory: ActorCriticMemory, restrict: Callable[[Floats], Floats]
    ) -> None:
        super().restrict_actor(memory, restrict)
        memory.critic_policy[...] = restrict(memory.critic_policy)

    def load_actor(self, memory: ActorCriticMemory, policy: Floats) -> None:
        states = policy.any(axis=1)
        memory.policy[:, :, states] = memory.critic_policy[:, :, states] = policy[states]
        # Finite logits let online learning change the policy.
        memory.logits[:, :, states] = np.where(policy[states] > 0, 0.0, -10.0)


def _resolve_critic(critic: Any) -> Algorithm:
    """Return the algorithm of `critic`: an algorithm, an agent, an agent class or its name."""
    if isinstance(critic, str):
        if critic not in sa_rl.agents.__all__:  # type: ignore[attr-defined]
            raise ValueError(
                f"critic must be the name of an agent, got {critic!r}. "
                f"{format_suggestion(critic, dir(sa_rl.agents))}"
            )
        critic = getattr(sa_rl.agents, critic)
    if isinstance(critic, Agent):
        critic = critic.algorithm
    elif algorithm_type := getattr(critic, "algorithm_type", None):
        critic = algorithm_type()
    if not (isinstance(critic, Algorithm) and critic.prediction and critic.discounted):
        raise ValueError(
            f"critic must evaluate a policy, as Retrace, QTrace and TDLambda do, got {critic!r}."
        )
    return critic


class NaturalActorCritic(Agent):
    """Natural actor-critic. `values` belongs to the critic, and `policy` to the actor.

    It accepts the keywords of `Agent` and the settings below.

    Args:
        critic: An agent that evaluates a policy, its class or its name. Only the settings of its
            algorithm are used. The default is `Retrace`.
        actor_stepsize: η. The default is 1 divided by the range of the rewards.
        update_every: The number of critic steps between actor updates. The default is 10 for each
            state-action pair, and at least 1,000.
        exploration: The weight of the uniform policy in the behavior, for an on-policy critic. The
            default is 0.05.

    Raises:
        ValueError: If `critic` does not evaluate a policy, if `behavior` is set for an on-policy
            critic, or if the legal actions are not known in advance.
    """

    algorithm_type = NaturalActorCriticAlgorithm
