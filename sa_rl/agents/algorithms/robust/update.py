"""The robust temporal-difference update, whose target is r + γ min_q Σ q(s') V(s').

The minimum is over the distributions q in the uncertainty set. For contamination it is linear in
the nominal distribution, so one transition gives an unbiased target. The other sets use multilevel
Monte Carlo with the model as a simulator. The kernel draws a level n with probability P(n) =
2^−(n+1), and then 2^(n+1) samples. With f the worst-case mean around an empirical distribution, the
estimate

    f(one sample) + (f(all) − (f(odd) + f(even))/2) / P(n)

has the mean E f(2^(max_level+1) samples), and uses max_level + 3 samples on average.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from sa_rl._jit import kernel
from sa_rl._jit.intrinsics import multiply_add
from sa_rl._jit.trees import share_array
from sa_rl._util.stored_keys import declare_stored_keys
from sa_rl._util.types import Floats, Ints
from sa_rl.agents.algorithms.robust.minimum import (
    TournamentTree,
    create_tournament_tree,
    get_root_index,
    rebuild_tree,
    set_leaf,
)
from sa_rl.engine.sources.alias import AliasTable, build_alias_table, draw_slot, get_item_index
from sa_rl.engine.update.estimate import UPDATES, EstimateState, add, best, expected, value
from sa_rl.engine.update.random import generate_bits
from sa_rl.engine.update.step import Step
from sa_rl.mdp.model import FiniteMDP
from sa_rl.mdp.sampling_mode import SamplingMode
from sa_rl.mdp.uncertainty import (
    Adversary,
    Contamination,
    UncertaintySet,
    find_allowed_destinations,
)
from sa_rl.mdp.uncertainty_kernels import Atoms, Ball, compute_worst_case_mean, make_atoms
from sa_rl.training.algorithm import Rule, Task

INVALID_TIMESTAMP = -1.0


class MultilevelSampler(NamedTuple):
    ball: Ball
    max_level: int
    table: AliasTable
    offsets: Ints
    successors: Ints
    """The next state of each outcome, or n_states for termination."""


class RobustParams(NamedTuple):
    gamma: float
    n_states: int
    uncertainty_params: Any
    """The radius of a contamination set, or else a `MultilevelSampler`."""
    sync_every: int
    """The number of updates between two averages of a federation, or 0."""


@declare_stored_keys(values="values", timestamp="stamp", policy="policy", scratch="scratch")
class RobustMemory(NamedTuple):
    values: TournamentTree
    """V of each state and then 0 for termination, with inf where the adversary cannot go."""
    timestamp: Floats
    """The update count at which `values` is valid. A sweep or an average invalidates it."""
    policy: Floats | None
    scratch: tuple[Atoms, Floats] | None


@kernel
def compute_greedy_value(policy: None, estimate: EstimateState, state: int) -> float:
    return best(estimate, state)


@kernel
def get_state_value(policy: None, estimate: EstimateState, state: int) -> float:
    return value(estimate, state)


@kernel
def compute_policy_value(policy: Floats, estimate: EstimateState, state: int) -> float:
    return expected(estimate, policy, state)


@cache
def _build_contamination_estimator(
    compute_state_value: Callable[..., float],
) -> Callable[..., float]:
    @kernel
    def estimate_next_value(
        params: RobustParams, estimate: EstimateState, memory: RobustMemory, step: Step
    ) -> float:
        values, nominal_value = memory.values, 0.0
        if not step.terminated:
            nominal_value = compute_state_value(memory.policy, estimate, step.next_state)
        elif values.nodes[params.n_states] != 0:
            # Without a model, the adversary can select termination once it has been observed.
            set_leaf(values, params.n_states, 0.0)
        min_value = min(values.nodes[np.uint64(get_root_index(values))], nominal_value)
        return (
            1 - params.uncertainty_params
        ) * nominal_value + params.uncertainty_params * min_value

    return estimate_next_value


@cache
def _build_multilevel_estimator(shift_mass: Callable[..., None]) -> Callable[..., float]:
    @kernel
    def compute_worst_mean(ball: Ball, atoms: Atoms, count: int, values: TournamentTree) -> float:
        shift_mass(ball, atoms, 0, count, values.nodes, get_root_index(values))
        return compute_worst_case_mean(atoms, 0, count, values.nodes)

    @kernel
    def estimate_next_value(
        params: RobustParams, estimate: EstimateState, memory: Any, step: Step
    ) -> float:
        sampler, (atoms, counts) = params.uncertainty_params, memory.scratch
        start = sampler.offsets[step.pair]
        width = sampler.offsets[step.pair + 1] - start
        level, level_bits = 0, generate_bits(step.noise, 0)
        while level < sampler.max_level and (level_bits >> np.uint64(level)) & np.uint64(1):
            level += 1
        counts[:, :width] = 0.0
        for sample in range(2 << level):
            slot = draw_slot(sampler.table, step.pair, generate_bits(step.noise, sample + 1))[0]
            counts[sample & 1, get_item_index(sampler.table, slot) - start] += 1.0
        total, inverse_probability = 0.0, float(1 << min(level + 1, sampler.max_level))
        for subset in range(4):  # Even samples, odd samples, all samples, and `step` alone.
            count, weight = width, inverse_probability if subset == 2 else -inverse_probability / 2
            for i in range(width):
                outcome_count = (
                    counts[subset, i] if subset < 2 else (counts[0, i] + counts[1, i]) / 2
                )
                atoms.probability[i] = outcome_count / (1 << level)
                atoms.destination[i] = sampler.successors[start + i]
            if subset == 3:
                count, weight, atoms.probability[0] = 1, 1.0, 1.0
                atoms.destination[0] = params.n_states if step.terminated else step.next_state
            total += weight * compute_worst_mean(sampler.ball, atoms, count, memory.values)
        return total

    return estimate_next_value


@cache
def _build_robust_update(
    compute_state_value: Callable[..., float],
    estimate_next_value: Callable[..., float],
    estimates_action_values: bool,
) -> Callable[..., None]:
    @kernel
    def update_robust_values(
        params: RobustParams, estimate: EstimateState, memory: RobustMemory, step: Step
    ) -> None:
        if not step.opens:  # These steps only account for the multilevel samples.
            return
        values = memory.values
        if memory.timestamp[0] != estimate.clock[UPDATES]:
            for state in range(params.n_states):
                if values.nodes[state] < np.inf:
                    values.nodes[state] = compute_state_value(memory.policy, estimate, state)
            rebuild_tree(values)
        entry = step.pair if estimates_action_values else step.state
        target = multiply_add(
            params.gamma, estimate_next_value(params, estimate, memory, step), step.reward
        )
        add(estimate, entry, target - value(estimate, entry))
        set_leaf(values, step.state, compute_state_value(memory.policy, estimate, step.state))
        memory.timestamp[0] = estimate.clock[UPDATES]
        if params.sync_every > 0 and int(estimate.clock[UPDATES]) % params.sync_every == 0:
            memory.timestamp[0] = INVALID_TIMESTAMP  # An average precedes the next update.

    return update_robust_values


def build_robust_rule(
    task: Task,
    uncertainty: UncertaintySet,
    max_level: int,
    estimates_action_values: bool,
    policy: Floats | None,
) -> Rule:
    """Return the robust update with its parameters and memory.

    Args:
        task: The learning problem.
        uncertainty: The set around each transition distribution.
        max_level: The maximum level of the multilevel estimator.
        estimates_action_values: Whether the update estimates action values rather than state
            values.
        policy: The (S, A) policy of the next action, or None for the greedy one.

    Raises:
        ValueError: If the samples cannot give an unbiased target, or do not cover a state that the
            adversary can select.
    """
    model, scratch = task.model, None
    compute_state_value: Callable[..., float] = get_state_value
    if estimates_action_values:
        compute_state_value = compute_greedy_value if policy is None else compute_policy_value
    if isinstance(uncertainty, Contamination):
        uncertainty_params: Any = uncertainty.radius
        estimate_next_value = _build_contamination_estimator(compute_state_value)
    elif model is None or task.sampling == SamplingMode.TRAJECTORY:
        raise ValueError(
            f"{type(uncertainty).__name__} is not linear in the transition distribution, so the "
            'single sample of a trajectory would bias the target. Pass sampling="iid" or '
            '"synchronous", which draw many samples from a model, or use Contamination.'
        )
    else:
        uncertainty_params, estimate_next_value = (
            _build_multilevel_sampler(model, uncertainty, max_level),
            _build_multilevel_estimator(uncertainty.worst_case_kernel),
        )
        width = int(np.diff(model.offsets).max())
        scratch = make_atoms(np.zeros(width), np.zeros(width, np.int32)), np.zeros((2, width))
    is_selectable = np.zeros(task.n_states + 1, dtype=bool)
    if model is not None:
        is_selectable = find_allowed_destinations(model)
        _validate_adversary_coverage(task, model, uncertainty)
    memory = RobustMemory(
        create_tournament_tree(is_selectable),
        np.full(1, INVALID_TIMESTAMP),
        policy if estimates_action_values else None,
        scratch,
    )
    update = _build_robust_update(compute_state_value, estimate_next_value, estimates_action_values)
    # Sweeps are averaged at their end, which already invalidates the values.
    sync_every = 0 if task.sampling == SamplingMode.SYNCHRONOUS else task.sync_every or 0
    params = RobustParams(task.gamma, task.n_states, uncertainty_params, sync_every)
    return Rule(update, params, memory)


def _build_multilevel_sampler(
    model: FiniteMDP, uncertainty: UncertaintySet, max_level: int
) -> MultilevelSampler:
    adversary = Adversary(model, uncertainty)
    ball = adversary.ball._replace(cost=share_array(adversary.ball.cost))
    table = build_alias_table(model.offsets, model.probability, model.next_state)
    return MultilevelSampler(
        ball, max_level, table, share_array(model.offsets), share_array(adversary.destination)
    )


def _validate_adversary_coverage(task: Task, model: FiniteMDP, uncertainty: UncertaintySet) -> None:
    if not uncertainty.leaves_support:
        return
    for state in np.flatnonzero(model.reachable & ~task.chain.visited_states)[:1]:
        raise ValueError(
            f"The adversary may lead to state {model.state_labels[state]}, which the behavior "
            "policy does not visit infinitely often, so its value cannot be learned. Pass a "
            "behavior policy that visits it. RobustTD accepts a behavior other than its policy "
            "with action_values=True."
        )
