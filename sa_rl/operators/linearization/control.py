"""The linearization of one-step tabular targets with a maximum or a contamination minimum."""

import numpy as np

from sa_rl.operators.base import ChainOperator
from sa_rl.operators.linearization.mixing import (
    compute_mixing_constants,
    compute_successor_probabilities,
    index_states,
    validate_sampling,
)
from sa_rl.operators.steps import TDErrors
from sa_rl.sa.linearization import Linearization, ReturnConstants, Switching
from sa_rl.sa.operator import NotApplicable


def linearize_control(
    operator: ChainOperator, errors: TDErrors, contamination: float = 0.0
) -> Linearization:
    """Linearize r + γ((1 − p)V(s′) + p min V) at a greedy policy and a state of minimum value.

    Args:
        operator: A tabular operator. On pairs, V is the maximum over actions, or the mean under
            `operator.policy` if there is one.
        errors: The TD errors at the fixed point.
        contamination: p, the probability that the adversary selects the next state.

    Raises:
        NotApplicable: If a condition of the instance bound fails.
    """
    validate_sampling(operator)
    chain, covered, gamma = operator.chain, operator.covered_entries, operator.gamma
    if gamma == 1:
        raise NotApplicable(
            "With a maximum over actions, the instance bound requires gamma < 1, got "
            f"gamma={operator.gamma}."
        )
    states, entry_states = index_states(operator)
    entry_count, root = len(covered), operator.root
    is_own_state = entry_states == np.arange(len(states))[:, None]

    action_gaps, entry_weights = None, np.ones(entry_count)
    if operator.per_pair and operator.policy is not None:
        entry_weights = operator.policy.ravel()[covered]
    value_weights = is_own_state * entry_weights
    if operator.per_pair and operator.policy is None:
        greedy_entries = np.where(is_own_state, root, -np.inf).argmax(axis=1)
        value_weights = np.eye(entry_count)[greedy_entries]
        action_gaps = root[greedy_entries][entry_states] - root

    terminates = bool(operator.mdp.terminated.any())
    state_values = np.append(value_weights @ root, 0.0 if terminates else np.inf)
    nominal = gamma * (1 - contamination) * compute_successor_probabilities(operator)
    minimum_weight = gamma * contamination
    is_minimum = np.arange(len(states)) == state_values.argmin()
    switching = Switching(
        discount=gamma,
        discounted_transitions=nominal + minimum_weight * is_minimum,
        contraction_gaps=1 - minimum_weight - nominal.sum(axis=1),
        value_weights=value_weights,
        entry_states=entry_states,
        action_gaps=action_gaps,
        minimum_weight=minimum_weight,
        state_gaps=state_values - state_values.min(),
    )

    squares = errors.square if operator.per_pair else chain.behavior_matrix @ errors.square
    max_td_error = float(np.abs(errors.per_row).max())
    returns = ReturnConstants(
        window=1,
        decay=0.0,
        max_updates_per_step=1,
        path_lipschitz=1 + gamma,
        mean_lipschitz=1 + gamma,
        innovation_lipschitz=1 + gamma,
        shift_lipschitz=1.0 if terminates else 1 - gamma,
        max_size=max_td_error,
        max_td_error=max_td_error,
        td_deviations=np.sqrt(squares[covered]),
        max_mean=0.0,
    )
    mixing, identity = compute_mixing_constants(operator, 1, 0.0), np.eye(entry_count)
    frequencies = mixing.entry_frequencies
    return Linearization(
        jacobian=frequencies[:, None]
        * (switching.discounted_transitions @ value_weights - identity),
        noise_covariance=np.diag(operator.noise_covariance),
        features=None,
        returns=returns,
        mixing=mixing,
        sensitivities=identity + (nominal[:, entry_states] + minimum_weight) * entry_weights,
        switching=switching,
    )
