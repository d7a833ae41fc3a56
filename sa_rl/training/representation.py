"""How an agent represents values: as a table, through a feature matrix, or through an encoder.

`feature_tables` imports SciPy, which a tabular agent does not need, so it is imported on use.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sa_rl._util.types import Floats
from sa_rl.engine.sources.observations import FeatureRingBuffer, FiniteIndexer, ObservationIndexer
from sa_rl.engine.update.estimate import EstimateState, create_estimate
from sa_rl.engine.update.feature_rows import DenseFeatures, SparseFeatures
from sa_rl.envs.adapters.environment import Environment
from sa_rl.features import Features
from sa_rl.mdp.limits import validate_horizon_size
from sa_rl.mdp.sampling_mode import SamplingMode
from sa_rl.mdp.spaces import is_categorical
from sa_rl.sa.stepsizes import Stepsize
from sa_rl.training.config import AgentConfig


@dataclass(frozen=True, eq=False)
class Representation:
    """The mapping from observations to the weights that determine their values.

    Attributes:
        indexer: Maps an observation to a row of the tables.
        feature_matrix: The features of each entry, if the agent is linear on a finite space.
        entries_per_state: The number of actions for action values, and 1 for state values.
        table_shape: (S, A) for action values, (S,) for state values, and (H, S, A) with a horizon.
    """

    indexer: ObservationIndexer
    feature_matrix: Any
    entries_per_state: int
    table_shape: tuple[int, ...]

    @property
    def weight_count(self) -> int:
        """The number of weights of one learner."""
        if isinstance(self.indexer, FeatureRingBuffer):
            return self.indexer.encoder.size
        if self.feature_matrix is None:
            return math.prod(self.table_shape)
        return self.feature_matrix.shape[1]

    def compute_squared_feature_norm(self, sampling: SamplingMode) -> float:
        """Return the maximum squared feature norm of one update, summed over a sweep's entries."""
        from sa_rl.training.feature_tables import compute_squared_norms, estimate_max_squared_norm

        if isinstance(self.indexer, FeatureRingBuffer):
            space = self.indexer.environment.observation_space
            return estimate_max_squared_norm(self.indexer.encoder, space)
        norms = compute_squared_norms(self.feature_matrix)
        return norms.sum() if sampling == SamplingMode.SYNCHRONOUS else norms.max()

    def build_initial_weights(self, config: AgentConfig) -> Floats:
        """Validate `config.initial`, and return it as flat weights."""
        try:
            initial = np.array(config.initial, dtype=np.float64)
        except (TypeError, ValueError) as error:
            raise TypeError(f"initial must be a number or an array: {error}") from error
        is_linear = config.features is not None
        shape = (self.weight_count,) if is_linear else self.table_shape
        if initial.shape not in ((), shape):
            raise ValueError(
                f"initial must be a number, or have the shape {shape} of the agent's "
                f"{'weights' if is_linear else 'values'}, got shape {initial.shape}."
            )
        if not is_linear and config.algorithm.estimates_action_values and initial.ndim:
            # −inf marks an illegal action. A live mask is unknown until its state is observed.
            may_be_illegal = ~self.indexer.legal | (self.indexer.read_mask is not None)
            initial[np.isneginf(initial) & may_be_illegal] = 0.0
        if not np.isfinite(initial).all():
            raise ValueError(
                "initial contains NaN or an infinite value. "
                f"Expected finite numbers, got {initial[~np.isfinite(initial)][0]}."
            )
        return np.broadcast_to(initial, shape).ravel()

    def build_estimate(
        self, config: AgentConfig, initial: Floats, stepsize: Stepsize, is_adaptive: bool
    ) -> EstimateState:
        """Build one learner's initial estimate. If `is_adaptive`, its stepsize is writable."""
        indexer, federation = self.indexer, config.federation
        features: DenseFeatures | SparseFeatures | None = None
        counts_recent_visits = federation.averaging == "importance" and federation.n_agents > 1
        if isinstance(indexer, FeatureRingBuffer):
            features = indexer.features
        elif self.feature_matrix is not None:
            from sa_rl.training.feature_tables import build_kernel_features

            counts_visits = counts_recent_visits or not stepsize.is_global
            features = build_kernel_features(self.feature_matrix, counts_visits)
        return create_estimate(
            initial,
            stepsize,
            n_actions=indexer.environment.actions.size,
            penalty=indexer.penalty if config.algorithm.estimates_action_values else None,
            features=features,
            trace=config.algorithm.uses_trace,
            polyak=config.polyak,
            sweeps=config.sampling == SamplingMode.SYNCHRONOUS,
            count_recent=counts_recent_visits,
            adaptive_stepsize=is_adaptive,
        )


def build_representation(config: AgentConfig, environment: Environment) -> Representation:
    """Build the representation of `config` on the result of `adapt_environment`."""
    algorithm, states, matrix = config.algorithm, environment.observations, None
    entry_count = environment.actions.size if algorithm.estimates_action_values else 1
    indexer: ObservationIndexer
    if states is None:
        from sa_rl.training.feature_tables import build_entry_encoder

        encoder = build_entry_encoder(config.features, environment.observation_space, entry_count)
        learner_count = config.n_runs * config.federation.n_agents
        indexer = FeatureRingBuffer(
            environment, encoder, entry_count, learner_count, algorithm.window
        )
    else:
        if config.features is not None:
            from sa_rl.training.feature_tables import build_feature_matrix

            matrix = build_feature_matrix(config.features, states, entry_count)
        legal = np.array(config.action_mask, bool) if np.ndim(config.action_mask) == 2 else None
        indexer = FiniteIndexer(environment, states, legal)
    shape: tuple[int, ...] = (
        (indexer.n_states, entry_count)
        if algorithm.estimates_action_values
        else (indexer.n_states,)
    )
    if config.horizon is not None:
        validate_horizon_size(config.horizon, math.prod(shape))
        shape = (config.horizon, *shape)
    return Representation(indexer, matrix, entry_count, shape)


def adapt_environment(environment: Environment, features: Any) -> Environment:
    """Return the environment as an agent with `features` uses it.

    An integer `Box` can have millions of elements and still fit in a table. Features that are
    computed from the observation need no table, so they are evaluated at each step, exactly as
    on a real-valued `Box`.

    Args:
        environment: The result of `open_environment`.
        features: The agent's `features` setting.

    Returns:
        `environment`, or a copy without an observation index and a model.
    """
    is_encoder = callable(features) or isinstance(features, Features)
    if not is_encoder or environment.observations is None:
        return environment
    if is_categorical(environment.observation_space):
        return environment
    reason = f"features= encodes the observations of {environment.observation_space} at each step"
    return replace(
        environment,
        model=None,
        observations=None,
        is_live=True,
        live_reason=reason,
        non_tabular_reason=f"The observations are not tabulated, because {reason}. "
        "Omit features=, or pass a matrix with a row for each observation.",
    )
