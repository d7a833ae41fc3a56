"""Read what an agent has learned as weights, values, policies and actions."""

from typing import Any

import numpy as np
from gymnasium.spaces import OneOf, Tuple

from sa_rl._jit.trees import is_stacked, map_leaves
from sa_rl._util.types import Bools, Floats, Ints
from sa_rl._util.validation import validate_integer
from sa_rl.engine.sources.observations import FeatureRingBuffer
from sa_rl.mdp.action_masks import decode_mask_batch
from sa_rl.sa.operator import NotApplicable
from sa_rl.training.resolution import ResolvedConfig
from sa_rl.training.run_state import RunState
from sa_rl.training.tasks import build_probability_function

ALL_RUNS, FIRST_RUN = slice(None), slice(1)


class EstimateReader:
    """Reads the run state without changing it. A result for `runs` has them on its first axis."""

    def __init__(self, resolved: ResolvedConfig, run_state: RunState) -> None:
        self._resolved, self._learners = resolved, run_state.learners
        self._dataset, self._deflation = run_state.dataset, run_state.deflation
        self._empirical_values = run_state.empirical_values
        self._is_encoded = isinstance(resolved.indexer, FeatureRingBuffer)
        self._cached_policy: tuple[bytes, Ints] | None = None
        self._random = np.random.default_rng([resolved.config.seed, 1])

    def get_weights(self, runs: slice) -> Floats:
        """Return the flat weights of `runs`, averaged over the agents. The result may be a view."""
        if self._empirical_values is not None:
            return self._empirical_values.compute_weights(runs)
        state = self._learners.state
        estimate, memory = _select_runs((state.estimate, state.memory), runs)
        weights = self._resolved.algorithm.get_weights(estimate, memory)
        return weights[:, 0] if weights.shape[1] == 1 else weights.mean(axis=1)

    def compute_values(self, runs: slice) -> Floats:
        """Return the value table of each of `runs`, with −inf for illegal actions."""
        resolved, weights = self._resolved, self.get_weights(runs)
        if self._is_encoded:
            raise NotApplicable(
                f"{resolved.environment.observation_space} has no table of values. "
                "Use agent.value_of(observation), agent.predict or agent.weights."
            )
        matrix = resolved.representation.feature_matrix
        entries = weights if matrix is None else (matrix @ weights.T).T
        tables = entries.reshape(len(entries), *resolved.representation.table_shape)
        if not resolved.algorithm.estimates_action_values:
            return tables.copy()
        return np.where(resolved.indexer.legal, tables, -np.inf)

    def compute_policies(self, runs: slice) -> Any:
        """Return greedy actions (runs, S) in control, and otherwise probabilities (runs, S, A)."""
        if not self._is_encoded and (tables := self._get_policy_tables(runs)) is not None:
            return tables.copy()
        values = self._dataset.mask_values(self.compute_values(runs))
        if self._deflation is None:
            return values.argmax(axis=-1)
        indices = range(self._learners.n_runs)[runs]
        return np.array([*map(self._deflation.choose_actions, indices, values, strict=True)])

    def parse_observations(self, observation: Any) -> tuple[Any, bool]:
        """Return the states in `observation`, and whether it is a batch.

        The states are indices on a finite space, and otherwise the observations themselves.
        """
        environment = self._resolved.environment
        observation = self._dataset.labels.encode_observation(observation, environment)
        index, space = environment.observations, environment.observation_space
        if _is_reset_result(observation) and not isinstance(space, Tuple | OneOf):
            raise TypeError(
                "observation is the (observation, info) pair that reset returns. Pass the "
                "observation alone."
            )
        if index is not None:
            if index.is_batch(observation):
                return index.get_indices(observation), True
            return np.array([index.index(observation)]), False
        if space.shape is None or np.shape(observation) == space.shape:
            return [observation], False
        if np.shape(observation)[1:] != space.shape:
            raise ValueError(
                f"observation must have the shape {space.shape}, or one more leading axis for a "
                f"batch, got shape {np.shape(observation)}."
            )
        return list(observation), True

    def compute_state_values(self, states: Any, period: int = 0) -> Floats:
        """Return the first run's values at `states`, of shape (states, entries per state)."""
        representation, indexer = self._resolved.representation, self._resolved.indexer
        weights = self.get_weights(FIRST_RUN)[0].reshape(self._resolved.config.horizon or 1, -1)
        weights = weights[self.validate_period(period)]
        if isinstance(indexer, FeatureRingBuffer):
            encodings = map(indexer.encoder.encode, states)
            sums = ((weights[columns] * values).sum(axis=-1) for columns, values in encodings)
            table = np.array(list(map(np.atleast_1d, sums)))
        else:
            width, matrix = representation.entries_per_state, representation.feature_matrix
            rows = (states[:, None] * width + np.arange(width)).ravel()
            entries = weights[rows] if matrix is None else matrix[rows] @ weights
            table = entries.reshape(len(states), width)
        if not self._resolved.algorithm.estimates_action_values:
            return table
        return np.where(self._get_legal_actions(states), table, -np.inf)

    def select_actions(self, states: Any, deterministic: bool, masks: Any, period: int = 0) -> Ints:
        """Return the first run's action indices at `states`, among those that `masks` allows."""
        self.validate_period(period)
        probabilities = self._compute_action_probabilities(states)
        if probabilities is None:
            scores = self._dataset.mask_values(self.compute_state_values(states, period), states)
            if self._deflation is not None:
                scores[np.arange(len(states)), self._get_cached_policy()[states]] = np.inf
        else:
            with np.errstate(divide="ignore"):
                scores = np.log(probabilities)
            if not deterministic:
                scores += self._random.gumbel(size=scores.shape)
        if masks is not None:
            is_allowed = decode_mask_batch(masks, self._resolved.environment.actions, len(scores))
            scores = np.where(is_allowed, np.maximum(scores, np.finfo(float).min), -np.inf)
        return scores.argmax(axis=-1)

    def validate_period(self, period: int) -> int:
        """Return `period`, or raise ValueError if the horizon does not include it."""
        horizon, period = self._resolved.config.horizon, validate_integer("period", period, 0)
        if period >= (horizon or 1):
            raise ValueError(
                f"period must be from 0 to {(horizon or 1) - 1} for an agent with "
                f"horizon={horizon}, got period={period}."
            )
        return period

    def _get_cached_policy(self) -> Ints:
        """Return the first run's greedy actions, which are cached until it takes another step."""
        version = self._learners.steps[0].tobytes()
        if self._cached_policy is None or self._cached_policy[0] != version:
            self._cached_policy = version, self.compute_policies(FIRST_RUN)[0]
        return self._cached_policy[1]

    def _get_policy_tables(self, runs: slice) -> Floats | None:
        memory = _select_runs(self._learners.state.memory, runs)
        if (learned_policies := self._resolved.algorithm.get_policies(memory)) is not None:
            return learned_policies[:, 0]
        if (policy := self._resolved.tasks[0].policy) is None:
            return None
        return np.broadcast_to(policy, (len(self._learners.steps[runs]), *policy.shape))

    def _get_legal_actions(self, states: Any) -> Bools:
        if not self._is_encoded:
            return self._resolved.indexer.legal[states]
        # Only a mask that is a function of the observation can be read without a step.
        environment = self._resolved.environment
        if environment.read_mask is None or not callable(self._resolved.config.action_mask):
            return np.ones((len(states), environment.actions.size), bool)
        return np.array([environment.read_mask(None, observation, {}) for observation in states])

    def _compute_action_probabilities(self, states: Any) -> Floats | None:
        """Return the policy's probabilities at `states`, or None if it is greedy."""
        resolved, policy = self._resolved, self._resolved.config.policy
        if not self._is_encoded:
            tables = self._get_policy_tables(FIRST_RUN)
            return None if tables is None else tables[0, states]
        if resolved.tasks[0].policy is None:
            return None
        if policy is None and resolved.algorithm.on_policy:
            policy = resolved.config.behavior
        if policy is None:
            return self._get_legal_actions(states).astype(np.float64)
        return np.array(
            list(map(build_probability_function(policy, resolved.environment, "policy"), states))
        )


def _select_runs(tree: Any, runs: slice) -> Any:
    return map_leaves(lambda leaf: leaf[runs] if is_stacked(leaf) else leaf, tree)


def _is_reset_result(observation: Any) -> bool:
    if not isinstance(observation, tuple) or len(observation) != 2:
        return False
    first, second = observation
    # Two dicts with the same keys are a batch of observations.
    return isinstance(second, dict) and not (isinstance(first, dict) and set(first) == set(second))
