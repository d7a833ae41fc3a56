"""Compute the long-run reward per step (gain) and relative values (bias) of a continuing task.

They satisfy gain + bias = R + P·bias. Howard's multichain policy iteration computes them by linear
solves, so the chain may be periodic, and an intermediate policy may have several recurrent classes.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from sa_rl._util.types import Floats, Ints
from sa_rl.mdp.labeled_results import Columns, LabeledResult, ValueTable
from sa_rl.mdp.linear_solve import compute_sup_norm
from sa_rl.mdp.model import FiniteMDP
from sa_rl.mdp.solvers.discounted import (
    WARM_START_GAMMA,
    build_policy_chain,
    compute_optimal_values,
)
from sa_rl.mdp.solvers.policies import (
    build_policy_matrix,
    build_reward_table,
    compute_policy_reward,
    encode_one_hot,
    find_states_without_actions,
    resolve_model,
    resolve_model_and_policy,
)
from sa_rl.mdp.solvers.reward_chain import GAIN_TOLERANCE, RewardChain
from sa_rl.mdp.solvers.robust import solve_robust
from sa_rl.mdp.uncertainty import UncertaintySet
from sa_rl.sa.markov import label_recurrent_classes
from sa_rl.sa.operator import NotApplicable

_REMEDY = "Solve each recurrent class separately, or use a discount gamma < 1."


@dataclass(frozen=True, eq=False, repr=False)
class AverageSolution(LabeledResult):
    """A policy, its reward per step and its relative values.

    Attributes:
        gain: The long-run reward per step.
        bias: The (S,) expected sums of reward − gain. Their stationary mean is 0.
        q: The (S, A) expected sums after a first action, which are −inf for illegal actions.
        policy: The (S, A) action probabilities.
        worst_model: With an uncertainty set, the model in it under which the policy has this gain.
            Otherwise None.
        estimated: Whether the model was estimated from samples, so that the values are estimates.
        state_labels: The model's label of each state.
        action_labels: The model's label of each action.
    """

    gain: float
    bias: Floats
    q: Floats
    policy: Floats
    worst_model: FiniteMDP | None = None
    estimated: bool = False
    state_labels: Sequence[Hashable] = ()
    action_labels: Sequence[Hashable] = ()

    def to_columns(self) -> Columns:
        """Return the action, the bias (as "value") and the action values of each state."""
        labels = self.state_labels, self.action_labels
        return ValueTable(self.bias, self.q, self.policy, *labels).to_columns()

    def __repr__(self) -> str:
        return (
            f"AverageSolution({self.q.shape[0]:,} states, {self.q.shape[1]:,} actions: the "
            f"{'estimated ' * self.estimated}gain is {self.gain:.6g})"
        )


def solve_average(mdp: Any, *, uncertainty: UncertaintySet | None = None) -> AverageSolution:
    """Compute the optimal gain and a deterministic policy that attains it.

    Args:
        mdp: A `FiniteMDP`, or anything that `FiniteMDP.from_env` accepts.
        uncertainty: An uncertainty set. If given, the worst-case gain is maximized.

    Returns:
        The optimal policy, its gain and its bias.

    Raises:
        NotApplicable: If an episode can terminate, or the model is multichain.
    """
    model, worst_model = resolve_model(mdp), None
    validate_average_reward_model(model, None)
    planner = partial(_run_policy_iteration, build_reward_table(model))
    if uncertainty is None:
        plan = planner(model.continuation)
    else:
        plan, worst_model = solve_robust(model, uncertainty, planner, _get_gain)
    return _build_solution(
        worst_model or model, plan[1], encode_one_hot(plan[2], model.legal), worst_model
    )


def evaluate_average(
    mdp: Any, policy: Any, *, uncertainty: UncertaintySet | None = None
) -> AverageSolution:
    """Compute the gain and the bias of a policy.

    Args:
        mdp: A `FiniteMDP`, or anything that `FiniteMDP.from_env` accepts.
        policy: A policy in any form that `sa_rl.evaluate` accepts.
        uncertainty: An uncertainty set. If given, the worst case is evaluated.

    Returns:
        The policy's table, its gain and its bias.

    Raises:
        NotApplicable: If an episode can terminate, or the policy has several recurrent classes.
    """
    (model, table), worst_model = resolve_model_and_policy(mdp, policy), None
    _validate_continuing_task(model)
    planner = partial(_evaluate_policy, model, table)
    if uncertainty is None:
        chain = planner(model.continuation)[1]
    else:
        (_, chain), worst_model = solve_robust(model, uncertainty, planner, _get_gain)
    _validate_unichain(
        model, chain.classes, "this policy" + " in the worst case" * bool(worst_model)
    )
    return _build_solution(worst_model or model, chain, table, worst_model)


def compute_start_gain(mdp: FiniteMDP, policy: Floats) -> float:
    """Return the expected gain of the table `policy` from the start, even if it is multichain."""
    return float(mdp.start @ _build_chain(mdp, policy, mdp.continuation).gain)


def validate_average_reward_model(mdp: FiniteMDP, policy: Floats | None) -> None:
    """Raise `NotApplicable` if `mdp` can terminate or is multichain under `policy`.

    If `policy` is None, the model is rejected only if it is multichain under every policy.
    """
    _validate_continuing_task(mdp)
    allowed = mdp.legal.astype(np.float64) if policy is None else policy
    adjacency = build_policy_matrix(mdp.continuation, allowed)
    classes = label_recurrent_classes(adjacency, ~mdp.can_act)
    _validate_unichain(mdp, classes, "any policy" if policy is None else "this policy")


def _validate_continuing_task(mdp: FiniteMDP) -> None:
    if mdp.terminated.any():
        state = np.searchsorted(mdp.offsets, mdp.terminated.argmax(), side="right") - 1
        raise NotApplicable(
            "Average reward requires episodes that never end, but an episode can terminate from "
            f"{mdp.names.format_state(state // mdp.n_actions)} (in arrays and files, an "
            "absorbing state with zero reward is terminal). Use a discount or gamma = 1, or "
            "redirect that outcome to the start state."
        )


def _run_policy_iteration(reward: Floats, continuation: Any) -> tuple[Floats, RewardChain, Ints]:
    states, legal = np.arange(len(reward)), np.isfinite(reward)
    actions = compute_optimal_values(continuation, reward, WARM_START_GAMMA)[2]
    policy_hashes = set()
    while True:
        chain = RewardChain(
            *build_policy_chain(continuation, reward, actions), find_states_without_actions(legal)
        )
        policy_hashes.add(hash(actions.tobytes()))
        next_gain = np.where(legal, (continuation @ chain.gain).reshape(legal.shape), -np.inf)
        keeps_gain = next_gain >= next_gain.max(
            axis=1, keepdims=True
        ) - GAIN_TOLERANCE * compute_sup_norm(chain.reward)
        if keeps_gain[states, actions].all():
            q = reward + (continuation @ chain.bias).reshape(legal.shape)
            score = np.where(keeps_gain, q, -np.inf)
            margin = (
                GAIN_TOLERANCE
                / 10
                * (compute_sup_norm(chain.bias) + compute_sup_norm(chain.reward))
            )
            improves = score.max(axis=1) > score[states, actions] + margin
        else:
            score, improves = next_gain, ~keeps_gain[states, actions]
        proposal = np.where(improves, score.argmax(axis=1), actions)
        # Only rounding error can reproduce an earlier policy.
        if hash(proposal.tobytes()) in policy_hashes:
            return chain.bias, chain, actions
        actions = proposal


def _get_gain(plan: tuple[Any, ...]) -> Floats:
    chain: RewardChain = plan[1]
    return chain.gain


def _build_chain(mdp: FiniteMDP, policy: Floats, continuation: Any) -> RewardChain:
    matrix = build_policy_matrix(continuation, policy)
    return RewardChain(matrix, compute_policy_reward(mdp, policy), ~mdp.can_act)


def _evaluate_policy(
    mdp: FiniteMDP, policy: Floats, continuation: Any
) -> tuple[Floats, RewardChain]:
    chain = _build_chain(mdp, policy, continuation)
    return chain.bias, chain


def _validate_unichain(mdp: FiniteMDP, classes: Ints, policy_description: str) -> None:
    if classes.max() > 0:
        first, second = (mdp.names.format_state((classes == label).argmax()) for label in (0, 1))
        raise NotApplicable(
            f"The problem is multichain: under {policy_description}, {first} and {second} never "
            f"reach each other, so the gain and the bias are not unique. {_REMEDY}"
        )


def _build_solution(
    mdp: FiniteMDP, chain: RewardChain, policy: Floats, worst_model: FiniteMDP | None
) -> AverageSolution:
    gains = np.ma.masked_array(chain.gain, ~mdp.can_act)
    if gains.max() - gains.min() > 100 * GAIN_TOLERANCE * compute_sup_norm(chain.reward):
        raise NotApplicable(
            f"The problem is multichain: the gain is {gains.max():.6g} from "
            f"{mdp.names.format_state(gains.argmax())} but {gains.min():.6g} from "
            f"{mdp.names.format_state(gains.argmin())}. {_REMEDY}"
        )
    gain = float(chain.gain[chain.classes.argmax()])
    q = build_reward_table(mdp) - gain + (mdp.continuation @ chain.bias).reshape(policy.shape)
    labels = mdp.state_labels, mdp.action_labels
    return AverageSolution(gain, chain.bias, q, policy, worst_model, mdp.estimated, *labels)
