"""The mapping from an environment's observations to rows of the tables that updates read.

Without a model, the legal actions of a state are known only after it is visited, and a `Box` space
has no fixed rows. An indexer fills in each row before any update reads it.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from sa_rl._jit.trees import share_array
from sa_rl._util.types import Bools, Floats, Ints
from sa_rl.engine.sources.omitted_states import Observe, OmittedStates
from sa_rl.engine.update.feature_rows import SparseFeatures
from sa_rl.envs.adapters.environment import Environment
from sa_rl.envs.adapters.validation import build_observation_validator
from sa_rl.features import Encoder
from sa_rl.mdp.policies import build_uniform_policy
from sa_rl.mdp.spaces import SpaceIndex

type RowCheck = Callable[[int, Any], None]


class ObservationIndexer(ABC):
    """Maps observations to rows, and maintains the tables that depend on the action masks.

    Args:
        environment: The environment whose observations are indexed.
        n_states: The number of rows.
        legal: The action masks, if they are known in advance and there is no model.

    Attributes:
        max_batch_size: The maximum number of steps to collect before learning from them.
        read_mask: Reads an observation's action mask. None if all masks are known.
        legal: Whether each action is legal in each row.
        uniform: The uniform policy over the legal actions.
        penalty: 0 for legal actions and −inf for illegal ones. None if no mask applies.
        policies: The policy tables that must take only legal actions, with their argument names.
        predictors: Deterministic policy tables, each with its `predict(observation, mask)`.
        masks: The action mask of each state visited so far.
        omitted_states: The states for which a policy gives no action, which must be terminal.
        checks: Functions to call with each newly filled row and its observation.
    """

    max_batch_size = 4096

    def __init__(self, environment: Environment, n_states: int, legal: Bools | None = None) -> None:
        legal = legal if environment.model is None else environment.model.legal
        self.environment, self.n_states = environment, n_states
        self.read_mask = environment.read_mask if legal is None else None
        self.legal = np.ones((n_states, environment.actions.size), bool) if legal is None else legal
        self.uniform = build_uniform_policy(self.legal)
        # Rows with no legal action are never read, so they need no penalty.
        is_masked = self.read_mask or (self.legal.any(axis=1) & ~self.legal.all(axis=1)).any()
        self.penalty = np.where(self.legal, 0.0, -np.inf) if is_masked else None
        self.policies: list[tuple[str, Floats]] = []
        self.predictors: list[tuple[Floats, Callable[[Any, Bools], int]]] = []
        self.masks: dict[int, bytes] = {}
        self.omitted_states = OmittedStates(environment.names)
        self.checks: list[RowCheck] = []

    @abstractmethod
    def create_observe_function(self, learner: int, env: Any) -> Observe:
        """Return one learner's `observe(observation, info, terminal)`, which returns a row."""

    def record_masks(self, masks: dict[int, bytes], checks: Sequence[RowCheck] = ()) -> None:
        """Record the action masks of states, and call `checks` on each new state.

        Raises:
            ValueError: If a state already has a different mask.
        """
        for state, mask in masks.items():
            if self.masks.get(state) == mask:
                continue
            if state in self.masks:
                raise ValueError(
                    f"State {state} was observed with two different action masks, so the "
                    "observation is not a Markov state. Add the variables that determine the mask "
                    "to the observation."
                )
            observation = self.environment.require_observations().get_element(state)
            if 0 in mask:
                self._apply_mask(state, observation, np.frombuffer(mask, bool))
            for check in checks:
                check(state, observation)
            self.masks[state] = mask

    def _apply_mask(self, row: int, observation: Any, mask: Bools) -> None:
        if not mask.any():
            raise create_empty_mask_error(row)
        for table, predict_action in self.predictors:
            table[row] = np.arange(len(mask)) == predict_action(observation, mask.copy())
        for name, table in self.policies:
            if table is not self.uniform and table[row, ~mask].any():
                raise ValueError(
                    f"{name} takes an action that the mask of state {row} forbids. The legal "
                    f"actions are {np.flatnonzero(mask).tolist()}."
                )
        self.legal[row], self.uniform[row] = mask, mask / mask.sum()
        if self.penalty is not None:
            self.penalty[row] = np.where(mask, 0.0, -np.inf)


class FiniteIndexer(ObservationIndexer):
    """An indexer with one row for each element of a finite observation space."""

    def __init__(self, environment: Environment, states: SpaceIndex, legal: Bools | None) -> None:
        super().__init__(environment, states.size, legal)
        self._get_index = states.index

    def create_observe_function(self, learner: int, env: Any) -> Observe:
        get_index, masks = self._get_index, self.masks
        if self.read_mask is None:
            if self.environment.model is None and not self.legal.any(axis=1).all():
                return self._index_validated_state
            return lambda observation, info, terminal: get_index(observation)
        read_raw_mask, decode_mask = self.read_mask.build_getter(env), self.read_mask.decode
        mask_cache: dict[Hashable, bytes] = {}  # Decoding is slow, and few masks are distinct.

        def index_observation(observation: Any, info: Any, terminal: bool) -> int:
            state = get_index(observation)
            if not terminal:
                raw_mask = read_raw_mask(observation, info)
                if (mask := mask_cache.get(key := _build_cache_key(raw_mask))) is None:
                    mask = mask_cache[key] = decode_mask(raw_mask).tobytes()
                if masks.get(state) != mask:
                    self.record_masks({state: mask}, self.checks)
            return state

        return index_observation

    def _index_validated_state(self, observation: Any, info: Any, terminal: bool) -> int:
        """Return the row of `observation`. A state with no legal action must be `terminal`."""
        state = self._get_index(observation)
        if not (terminal or self.legal[state].any()):
            raise create_empty_mask_error(state)
        return state


class FeatureRingBuffer(ObservationIndexer):
    """An indexer that stores the features of each learner's latest observations in a ring buffer.

    Args:
        environment: The environment whose observations are indexed.
        encoder: Computes the features of an observation.
        blocks: The number of feature rows for each observation: one for each action, or one.
        n_learners: The number of learners.
        window: The number of past steps that an update reads.
    """

    max_batch_size = 128

    def __init__(
        self, environment: Environment, encoder: Encoder, blocks: int, n_learners: int, window: int
    ) -> None:
        # The last step of an episode stores two observations, including that of the reset.
        self._capacity = 2 * (self.max_batch_size + window + 1)
        super().__init__(environment, n_learners * self._capacity)
        self.encoder = encoder
        self._write_positions = [0] * n_learners
        shape = self.n_states, blocks, encoder.width
        self._columns, self._values = np.zeros(shape, np.uint32), np.zeros(shape)
        offsets = np.arange(self.n_states * blocks + 1, dtype=np.uint64) * np.uint64(encoder.width)
        csr_arrays = offsets, self._columns.reshape(-1), self._values.reshape(-1)
        self.features = SparseFeatures(*map(share_array, csr_arrays))
        self._policy_functions: list[tuple[Floats, Callable[[Any], Floats]]] = []

    def create_policy_table(self, policy: Callable[[Any], Floats]) -> Floats:
        """Return a table in which each observation's row is filled with `policy(observation)`."""
        table = self.uniform.copy()
        self._policy_functions.append((table, policy))
        return table

    def create_observe_function(self, learner: int, env: Any) -> Observe:
        validate_observation = build_observation_validator(self.environment.observation_space)

        def store_observation(observation: Any, info: Any, terminal: bool) -> int:
            validate_observation(observation)
            columns, values = self.encoder.encode(observation)
            if math.isnan(np.vdot(values, values)):
                raise ValueError(
                    f"The features of the observation {observation!r} contain NaN. "
                    "reset and step must return finite observations."
                )
            position = self._write_positions[learner]
            self._write_positions[learner] = (position + 1) % self._capacity
            row = learner * self._capacity + position
            self._columns[row], self._values[row] = columns, values
            if not terminal:
                for table, policy in self._policy_functions:
                    table[row] = policy(observation)
                if self.read_mask is not None:
                    self._apply_mask(row, observation, self.read_mask(env, observation, info))
                for check in self.checks:
                    check(row, observation)
            return row

        return store_observation


def _build_cache_key(mask: Any) -> Hashable:
    """Return an immutable copy of the contents of `mask`, which the environment may overwrite."""
    if isinstance(mask, np.ndarray):
        return _build_cache_key(mask.tolist()) if mask.dtype.hasobject else mask.tobytes()
    if isinstance(mask, tuple | list):
        return tuple([x if isinstance(x, int) else _build_cache_key(x) for x in mask])
    if isinstance(mask, Mapping):
        return tuple([(key, _build_cache_key(item)) for key, item in mask.items()])
    if mask is None or isinstance(mask, np.generic):
        return mask
    return _build_cache_key(np.asarray(mask)) if np.ndim(mask) else repr(mask)


def create_empty_mask_error(state: int) -> ValueError:
    """Return the error for a non-terminal `state` that has no legal action."""
    return ValueError(
        f"The action mask of state {state} allows no action, but the state is not terminal. "
        "Terminate the episode there, or pass action_mask=False."
    )


def build_sparse_features(offsets: Ints, columns: Ints, values: Floats) -> SparseFeatures:
    """Return CSR features with unsigned indices, which compiled code reads fastest."""
    offsets, columns = offsets.astype(np.uint64), columns.astype(np.uint32)
    return SparseFeatures(
        share_array(offsets), share_array(columns), share_array(values.astype(np.float64))
    )
