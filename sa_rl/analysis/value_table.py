"""The first run's values and policy with their labels, for data frames and plots."""

from collections.abc import Hashable, Sequence

import numpy as np

from sa_rl.analysis.errors import Analysis
from sa_rl.mdp.labeled_results import ValueTable
from sa_rl.mdp.solvers.policies import encode_one_hot
from sa_rl.mdp.state_grid import find_state_grid
from sa_rl.sa.operator import NotApplicable
from sa_rl.tracking.value_map import ValueMap
from sa_rl.training.estimate_reader import FIRST_RUN

_MAX_LOGGED_STATE_COUNT = 10**5  # Above this, a picture that nobody requested takes seconds.


def get_state_labels(analysis: Analysis) -> Sequence[Hashable]:
    """Return the state labels of the model, of a dataset or of the observation space."""
    environment = analysis.resolved.environment
    if environment.model is not None:
        return environment.model.state_labels
    labels = analysis.run_state.dataset.labels.states
    return labels or environment.require_observations().list_labels()


def get_action_labels(analysis: Analysis) -> Sequence[Hashable]:
    """Return the action labels of the model, of a dataset or of the action space."""
    environment = analysis.resolved.environment
    if environment.model is not None:
        return environment.model.action_labels
    return analysis.run_state.dataset.labels.actions or environment.actions.list_labels()


def build_value_table(analysis: Analysis) -> ValueTable:
    """Return the first run's estimate. A state's value is the policy's mean of its action values.

    Raises:
        NotApplicable: If the observation space is not finite.
    """
    values = analysis.reader.compute_values(FIRST_RUN)[0]
    policy = analysis.reader.compute_policies(FIRST_RUN)[0]
    if policy.dtype.kind != "f":
        policy = encode_one_hot(policy, analysis.resolved.indexer.legal)
    labels = get_state_labels(analysis), get_action_labels(analysis)
    if not analysis.resolved.algorithm.estimates_action_values:
        return ValueTable(values, None, policy, *labels)
    state_values = (policy * np.where(policy > 0, values, 0.0)).sum(axis=-1)
    return ValueTable(state_values, values, policy, *labels)


def build_value_map(analysis: Analysis, period: int = 0) -> ValueMap:
    """Return the plot data for the first run's values and policy in `period`.

    Raises:
        NotApplicable: If the observation space is not finite.
        ValueError: If `period` is out of range.
    """
    config, environment = analysis.resolved.config, analysis.resolved.environment
    table, model = build_value_table(analysis), environment.model
    period, (state_count, action_count) = (
        analysis.reader.validate_period(period),
        table.policy.shape[-2:],
    )
    values = table.v.reshape(-1, state_count)[period]
    policy = table.policy.reshape(-1, state_count, action_count)[period]
    title = f"{config.name} on {environment.name}"
    title += "" if config.horizon is None else f", period {period}"
    is_active = policy.any(axis=1) if model is None else model.reachable & ~model.terminal
    labels = table.state_labels, table.action_labels
    grid = find_state_grid(*labels, model)
    return ValueMap(title, values, policy, is_active, *labels, grid)


def build_logged_value_map(analysis: Analysis) -> ValueMap | None:
    """Return the TensorBoard value map, or None if the table is too large or a run diverged."""
    observations = analysis.resolved.environment.observations
    if observations is None or observations.size > _MAX_LOGGED_STATE_COUNT:
        return None
    if analysis.run_state.learners.diverged.any():
        return None
    try:
        return build_value_map(analysis)
    except NotApplicable:  # The features encode observations without a table.
        return None
