"""The runner of `learn_from`, which applies the compiled update to recorded transitions."""

from functools import partial
from typing import Any

import numpy as np

from sa_rl._util.types import Bools, Floats, Ints
from sa_rl._util.validation import validate_integer
from sa_rl.bounds.transition_counts import TransitionCounts
from sa_rl.engine.loop.progress import RUNNING_RETURN
from sa_rl.engine.sources.batches import TransitionBatch, concatenate_batches
from sa_rl.engine.sources.observations import FeatureRingBuffer, create_empty_mask_error
from sa_rl.mdp.sampling_mode import SamplingMode
from sa_rl.mdp.transitions import Transitions
from sa_rl.training.dataset.coverage import (
    build_action_mask,
    normalize_rows,
    renormalize_policy,
    restrict_learners,
    restrict_task,
)
from sa_rl.training.dataset.state import merge_counts
from sa_rl.training.resolution import ResolvedConfig
from sa_rl.training.run_state import RunState
from sa_rl.training.runners.base import Runner

_MAX_BLOCK_LENGTH = 2**17
_MAX_EXPANDED_ROWS = 10**7


class DatasetRunner(Runner):
    """Gives every run the `transitions` in order, `epochs` times.

    With `epochs` None it makes one pass, and then sets the values to the data's fixed point. The
    constructor only validates: the agent is first modified by `advance`.
    """

    def __init__(
        self,
        resolved: ResolvedConfig,
        run_state: RunState,
        transitions: Transitions,
        epochs: int | None,
        accumulate: bool,
    ) -> None:
        _validate_agent(resolved, transitions)
        if not isinstance(accumulate, bool | np.bool_):
            raise TypeError(f"accumulate must be True or False, got {accumulate!r}.")
        epoch_count = 1 if epochs is None else validate_integer("epochs", epochs)
        self.step_count = len(transitions) * epoch_count
        self.overwrites_values, self._accumulates = epochs is None, accumulate
        environment = resolved.environment
        self._resolved, self._learners = resolved, run_state.learners
        self._run_counts, self._dataset = run_state.counts, run_state.dataset
        self._labels = self._dataset.labels.add_names(transitions, environment)
        rows = self._labels.encode_transitions(transitions, environment).convert_to_indices(
            environment.observations, environment.actions, environment.model
        )
        self._rows, self._next_row, self._has_started = rows, 0, False
        self._is_selected_by_outcome = transitions.is_selected_by_outcome or (
            bool(accumulate) and self._dataset.is_selected_by_outcome
        )
        self._ends_episode = transitions.terminated | transitions.truncated
        self._observe = resolved.indexer.create_observe_function(0, None)
        self._is_encoded = isinstance(resolved.indexer, FeatureRingBuffer)
        self._task, self._is_restricted = resolved.tasks[0], False
        self._counts: TransitionCounts | None = None
        self._earlier_counts: TransitionCounts | None = None
        self._encoded_rows: Any = None
        if self._is_encoded:
            return
        if resolved.indexer.read_mask is not None:
            states = environment.require_observations()
            for state in np.union1d(rows.states, rows.next_states[~rows.terminated]):
                self._observe(states.get_element(state), {}, False)
        for acting_states in rows.states, rows.next_states[~rows.terminated]:
            resolved.indexer.omitted_states.validate_states(acting_states)
        is_dead_end = ~np.asarray(resolved.indexer.legal.any(axis=1))
        if (
            is_dead_end.any()
            and (enters_dead_end := is_dead_end[rows.next_states] & ~rows.terminated).any()
        ):
            raise create_empty_mask_error(rows.next_states[enters_dead_end.argmax()])
        self._full_block = self._build_block(
            slice(0, len(transitions))
        )  # Validates before learning.

    def advance(self, step_count: int, threads: int | None = None) -> None:
        if not self._has_started:
            self._has_started = True
            self._dataset.labels = self._labels
            self._restrict_actions(self._prepare_ring() if self._is_encoded else self._count_rows())
        size = len(self._rows.rewards)
        max_batch_size = (
            self._resolved.indexer.max_batch_size if self._is_encoded else _MAX_BLOCK_LENGTH
        )
        while step_count > 0:
            rows = slice(
                self._next_row, min(size, self._next_row + min(step_count, max_batch_size))
            )
            block = (
                self._build_block(rows) if self._is_encoded else self._full_block.slice_rows(rows)
            )
            if self._encoded_rows is not None:
                self._encoded_rows.append_block(block)
            self._refresh_ring()
            episodes, reward = self._compute_episode_totals(block, rows)
            self._learners.replay_batch(block, threads=threads)
            self._learners.episodes[...], self._learners.return_sums[...] = episodes, reward
            self._next_row, step_count = rows.stop % size, step_count - len(block.pairs)
            if self.overwrites_values and rows.stop == size and not self._learners.diverged.any():
                self._converge_values()

    def _count_rows(self) -> Bools:
        """Count the dataset's transitions, and return the pairs that have data."""
        run_counts, block, shape = self._run_counts, self._full_block, self._task.legal.shape
        dataset, counts = self._dataset, TransitionCounts(*shape)
        counts.add(block.pairs, block.next_states, block.rewards, block.terminated)
        start_states = block.states[np.append(True, block.last[:-1])]
        start_counts = np.bincount(start_states, minlength=shape[0])
        # A fixed number of epochs continues from the values learned from earlier datasets.
        retained_counts = (
            dataset.counts if self._accumulates or not self.overwrites_values else None
        )
        if self._accumulates and dataset.start_counts is not None:
            start_counts += dataset.start_counts
        elif dataset.has_mixed_counts and not self._accumulates:
            run_counts.observed = [TransitionCounts(*shape) for _ in run_counts.observed]
            dataset.has_mixed_counts = False
        online_counts = run_counts.get_online_counts(0) if run_counts.observed else None
        self._earlier_counts = merge_counts(
            TransitionCounts(*shape), [retained_counts, online_counts]
        )
        self._counts = merge_counts(counts, [self._earlier_counts])
        dataset.counts = merge_counts(counts, [dataset.counts] if self._accumulates else [])
        dataset.start_counts = start_counts
        dataset.is_selected_by_outcome = self._is_selected_by_outcome
        return self._add_logged_pairs(self._counts.count_pairs() > 0)

    def _prepare_ring(self) -> Bools:
        """Return the actions that have data, as one row that holds for every observation."""
        if self.overwrites_values:
            from sa_rl.training.dataset.encoded_rows import EncodedRows

            self._encoded_rows = EncodedRows(self._resolved.indexer, self._task)  # type: ignore[arg-type]
        action_counts = np.bincount(self._rows.actions, minlength=self._task.n_actions)
        return self._add_logged_pairs(action_counts[None] > 0)

    def _add_logged_pairs(self, is_logged: Bools) -> Bools:
        """Record `is_logged`, with the pairs of earlier datasets that the values still reflect."""
        dataset = self._dataset
        if dataset.is_logged is not None and (self._accumulates or not self.overwrites_values):
            is_logged = is_logged | dataset.is_logged
        dataset.is_logged = self._is_logged = is_logged
        return is_logged

    def _restrict_actions(self, is_logged: Bools) -> None:
        """Make the update and the greedy policy use only the pairs in `is_logged`."""
        resolved, task, dataset = self._resolved, self._task, self._dataset
        algorithm, legal = resolved.algorithm, task.legal
        dataset.action_mask = None
        if not (algorithm.estimates_action_values or algorithm.control):
            return  # An update of state values reads no action but the logged one.
        if self._is_encoded:
            mask = is_logged
            is_complete = bool(mask.all())
        else:
            mask = build_action_mask(is_logged, legal)
            is_complete = np.array_equal(mask, legal)
        if is_complete:
            return
        self._is_restricted = True
        if task.policy is None:
            dataset.action_mask = mask
            restrict = partial(renormalize_policy, mask=mask)
            algorithm.restrict_actor(self._learners.state.memory, restrict)
        self._task = restrict_task(task, is_logged)
        self._learners = restrict_learners(self._learners, algorithm, self._task, resolved.estimate)

    def _refresh_ring(self) -> None:
        """Restrict the rows of the ring buffer again, since each block overwrites them."""
        if not (self._is_encoded and self._is_restricted):
            return
        task = restrict_task(self._resolved.tasks[0], self._is_logged)
        self._learners = restrict_learners(
            self._learners, self._resolved.algorithm, task, self._resolved.estimate
        )

    def _converge_values(self) -> None:
        # It loads SciPy, which a fixed number of epochs does not need.
        from sa_rl.training.dataset.convergence import converge_values

        if self._is_encoded:
            task, block = self._encoded_rows.build_task()
            task = restrict_task(task, self._is_logged) if self._is_restricted else task
        else:
            task, block = self._task, self._full_block
            if self._earlier_counts:
                block = concatenate_batches([_expand_counts(self._earlier_counts, block), block])
        converge_values(self._resolved, self._learners, task, self._counts, block)

    def _compute_episode_totals(self, block: TransitionBatch, rows: slice) -> tuple[Ints, Floats]:
        """Return the episode counts and return sums, in which a discontinuity is no ending."""
        learners = self._learners
        if not self._ends_episode[rows].any():
            return learners.episodes.copy(), learners.return_sums.copy()
        end_rows = np.flatnonzero(block.last)
        running_return = learners.state.progress.returns[0, 0, RUNNING_RETURN]
        returns = np.diff(np.cumsum(block.rewards)[end_rows], prepend=-running_return)[
            self._ends_episode[rows][end_rows]
        ]
        return learners.episodes + len(returns), learners.return_sums + returns.sum()

    def _build_block(self, rows: slice) -> TransitionBatch:
        dataset = self._rows
        states, next_states = dataset.states[rows], dataset.next_states[rows]
        terminated = dataset.terminated[rows]
        if self._is_encoded:
            states = self._encode_observations(states, np.zeros_like(terminated))
            next_states = self._encode_observations(next_states, terminated)
        pairs = states * self._resolved.environment.actions.size
        pairs += dataset.actions[rows]
        last, probabilities = (
            terminated | dataset.truncated[rows],
            self._get_behavior_probabilities(pairs, rows),
        )
        return TransitionBatch(
            states, pairs, dataset.rewards[rows], next_states, terminated, last, probabilities
        )

    def _encode_observations(self, observations: Any, terminal: Any) -> Ints:
        rows = zip(observations, terminal, strict=True)
        return np.array([self._observe(each, {}, is_terminal) for each, is_terminal in rows])

    def _get_behavior_probabilities(self, pairs: Ints, rows: slice) -> Floats:
        resolved, actions = self._resolved, self._rows.actions[rows]
        recorded = self._rows.behavior_probabilities
        behavior = resolved.tasks[0].behavior
        if behavior is None or (recorded is not None and not resolved.algorithm.on_policy):
            behavior = resolved.indexer.uniform  # It is used only to detect illegal actions.
        probabilities = behavior.take(pairs)
        if not probabilities.all():
            row = int(probabilities.argmin())
            action = resolved.environment.names.format_action(actions[row])
            raise ValueError(
                f"Row {row + rows.start} takes {action}, which is illegal "
                "there, or which the agent's behavior never takes. Pass the policy that generated "
                "the dataset as behavior=, to an off-policy agent such as Retrace or QLearning."
            )
        if recorded is None:
            return probabilities
        is_fixed_policy = resolved.algorithm.on_policy and resolved.tasks[0].behavior is not None
        if is_fixed_policy and not np.allclose(recorded[rows], probabilities, atol=1e-3):
            raise ValueError(
                f"{resolved.config.name} is on-policy, but behavior_probabilities differ "
                "from its policy. Use an off-policy agent, such as Retrace or VTrace."
            )
        return recorded[rows]


def _expand_counts(counts: TransitionCounts, dataset: TransitionBatch) -> TransitionBatch:
    """Return `counts` as one-step episodes, scaled down if they far outnumber `dataset`."""
    rows = counts.to_arrays()
    scale = min(1.0, max(_MAX_EXPANDED_ROWS, len(dataset.pairs)) / counts.samples)
    outcomes = np.repeat(np.arange(len(counts)), np.ceil(rows["counts"] * scale).astype(np.int64))
    pairs = rows["pairs"][outcomes]
    return TransitionBatch(
        pairs // counts.n_actions,
        pairs,
        (rows["reward_sum"] / rows["counts"])[outcomes],
        rows["next_states"][outcomes],
        rows["terminated"][outcomes],
        np.ones(len(pairs), bool),
        normalize_rows(counts.count_pairs()).take(pairs),
    )


def _validate_agent(resolved: ResolvedConfig, transitions: Transitions) -> None:
    config, name = resolved.config, resolved.config.name
    if not isinstance(transitions, Transitions):
        raise TypeError(
            f"learn_from takes sa_rl.Transitions, got {type(transitions).__name__}. Create them "
            "with Transitions.from_csv(path), or from a list with Transitions(*zip(*steps))."
        )
    is_single_trajectory = config.sampling == SamplingMode.TRAJECTORY and len(resolved.tasks) == 1
    if not is_single_trajectory or resolved.rules[0].explorer:
        raise ValueError(
            f"{name} must choose its own samples. learn_from requires a single agent with "
            'sampling="trajectory" that does not learn its behavior policy.'
        )
    is_behavior_unknown = config.behavior is None or resolved.tasks[0].behavior is None
    if (
        resolved.algorithm.uses_importance_ratio
        and is_behavior_unknown
        and transitions.behavior_probabilities is None
    ):
        raise ValueError(
            f"{name} uses importance ratios. Pass the policy that generated the dataset as "
            "behavior=, or give Transitions its behavior_probabilities."
        )
    if resolved.indexer.read_mask is not None and not callable(config.action_mask):
        raise ValueError(
            f"{resolved.environment.name} has action masks, which a dataset does not record. Pass "
            "action_mask= as an (S, A) array or a function of the observation."
        )
