"""The Poisson constants of a trajectory, as the instance bound uses them (Lemmas 1 and 2)."""

import numpy as np
from scipy import sparse

from sa_rl._util.types import Floats, Ints
from sa_rl.operators.base import ChainOperator
from sa_rl.sa import markov
from sa_rl.sa.linearization import MixingConstants
from sa_rl.sa.operator import NotApplicable

MAX_ENTRY_COUNT = 500
"""The maximum number of entries for which a linearization is built."""

_MAX_MULTIPLICATION_COUNT = 2e9
_CALL_COST = 50_000  # The overhead of one iteration over elapsed steps, in multiplications.


def validate_sampling(operator: ChainOperator) -> None:
    """Raise `NotApplicable` unless one trajectory visits all of at most 500 entries repeatedly."""
    if operator.chain.sampling != "trajectory":
        raise NotApplicable(
            f'The instance bound requires sampling="trajectory", got "{operator.chain.sampling}".'
        )
    markov.require_size(
        len(operator.covered_entries), MAX_ENTRY_COUNT, "the instance bound", "entries"
    )
    operator.require_coverage()
    is_unlearned = np.zeros(operator.n_entries, bool)
    is_unlearned[np.setdiff1d(operator.covered_entries, operator.learned_entries)] = True
    operator.chain.require_visited_entries(is_unlearned, operator.per_pair)
    if not operator.entry_frequencies[operator.covered_entries].min() > 0:
        raise NotApplicable(
            "The frequency of an entry underflows to 0. Use a behavior policy that visits every "
            "entry more often."
        )


def index_states(operator: ChainOperator) -> tuple[Ints, Ints]:
    """Return the visited states, and each covered entry's index among them."""
    action_count = operator.mdp.n_actions if operator.per_pair else 1
    return np.unique(operator.covered_entries // action_count, return_inverse=True)


def compute_successor_probabilities(operator: ChainOperator) -> Floats:
    """Return the probability that each entry continues to each visited state, shape (m, S)."""
    transitions = operator.mdp.continuation if operator.per_pair else operator.chain.transitions
    return transitions[operator.covered_entries][:, index_states(operator)[0]].toarray()


def compute_mixing_constants(
    operator: ChainOperator, window: int | None, decay: float
) -> MixingConstants:
    """Compute the constants of the operator's sampling chain.

    Args:
        operator: An operator that passes `validate_sampling`.
        window: The number of TD errors in a return, or None for an eligibility trace.
        decay: The factor by which a trace decays at each step.
    """
    chain, covered = operator.chain, operator.covered_entries
    states, entry_states = index_states(operator)
    transitions = sparse.csr_array(chain.transitions[states][:, states])
    frequencies, start = chain.state_frequencies[states], chain.mdp.start[states]
    ending = (
        chain.termination_probability
        if operator.per_pair
        else chain.behavior_matrix @ chain.termination_probability
    )
    successors = compute_successor_probabilities(operator)
    action_probabilities = np.ones(len(covered))
    if operator.per_pair:
        action_probabilities = chain.behavior.ravel()[covered]

    if chain.time_limit is None:
        restarts = np.outer((chain.behavior_matrix @ chain.termination_probability)[states], start)
        deviation = markov.compute_deviation_matrix(transitions.toarray() + restarts, frequencies)
        weights, state_oscillations = np.abs(deviation), np.ptp(deviation, axis=0)
        poisson_constant = float(weights.sum(axis=1).max())
        if window is None:
            oscillation = 2 * (poisson_constant + 1 / (1 - decay))
        else:
            oscillation = poisson_constant + window
    else:
        remaining = np.arange(1.0, chain.time_limit + 1)
        truncation = decay**remaining if window is None else 2.0 * (remaining < window)
        weights, state_oscillations, max_episode_length = _solve_under_time_limit(
            transitions, chain.occupancy[:, states], truncation.astype(np.float64)
        )
        oscillation = 1 + max_episode_length
        if window == 1 and operator.features is None:
            oscillation = 1 + min(max_episode_length, float(weights.sum(axis=1).max()))

    entry_weights = weights[:, entry_states] * action_probabilities
    can_restart = (ending[covered] > 0) | (chain.time_limit is not None)
    can_follow = (successors > 0) | np.outer(can_restart, start > 0)
    return MixingConstants(
        state_frequencies=frequencies,
        entry_frequencies=operator.entry_frequencies[covered],
        entry_transitions=successors[:, entry_states] * action_probabilities,
        poisson_weights=entry_weights,
        next_poisson_weights=np.array([entry_weights[row].max(axis=0) for row in can_follow]),
        count_oscillations=np.maximum(
            operator.per_pair / 2 + action_probabilities * state_oscillations[entry_states], 0.5
        ),
        oscillation=oscillation,
    )


def _solve_under_time_limit(
    transitions: sparse.csr_array, occupancy: Floats, truncation: Floats
) -> tuple[Floats, Floats, float]:
    """Solve the Poisson equation backward over the remaining steps of an episode.

    Args:
        transitions: The probability of each next state within an episode, shape (S, S).
        occupancy: The stationary distribution of (elapsed steps, state).
        truncation: Item l bounds the relative change of a mean return with l + 1 steps remaining.

    Returns:
        The (S, S) bound on the solution, the oscillation of each state's visit count, and the
        maximum expected number of steps until a restart.
    """
    state_count, time_limit = occupancy.shape[1], len(truncation)
    cost = time_limit * (_CALL_COST + state_count * (transitions.nnz + 4 * state_count))
    markov.require_size(
        cost, _MAX_MULTIPLICATION_COUNT, "the instance bound under a time limit", "multiplications"
    )
    frequencies, identity = occupancy.sum(axis=0), np.eye(state_count)
    truncated_frequencies = truncation[::-1][: len(occupancy)] @ occupancy
    excess_visits, truncated_visits, weights = np.zeros((3, state_count, state_count))
    minimum, maximum, expected_steps = np.zeros((3, state_count))
    for relative_change in truncation:
        excess_visits = identity - frequencies + transitions @ excess_visits
        truncated_visits = relative_change * identity + transitions @ truncated_visits
        expected_steps = 1 + transitions @ expected_steps
        correction = truncated_visits + np.outer(expected_steps, truncated_frequencies)
        weights = np.maximum(weights, np.abs(excess_visits) + correction)
        minimum = np.minimum(minimum, excess_visits.min(axis=0))
        maximum = np.maximum(maximum, excess_visits.max(axis=0))
    return weights, maximum - minimum, float(expected_steps.max())
