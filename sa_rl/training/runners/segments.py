"""Learning from several environments, which supply segments of consecutive steps in rounds.

A learner takes the segments of a round one after another. The last step of a segment reaches the
update as a truncation, so no window or trace spans two environments. The size of a round depends
only on the learner's step count, so results do not depend on how `learn` is split.
"""

from collections import defaultdict, deque
from typing import NamedTuple, Protocol

import numpy as np

from sa_rl.engine.loop.progress import EPISODES, RETURN_SUM, RUNNING_RETURN
from sa_rl.engine.sources.batches import TransitionBatch
from sa_rl.engine.sources.observations import FiniteIndexer
from sa_rl.training.resolution import ResolvedConfig
from sa_rl.training.run_state import RunState
from sa_rl.training.runners.base import Runner

type LearnerIndex = tuple[int, int]

_MIN_SEGMENT_LENGTH, _MAX_SEGMENT_LENGTH = 64, 1024
_WEIGHTS_PER_STEP = 128  # A round copies the weights, so a large table gets longer segments.
_MIN_ROUNDS_PER_DOUBLING = 10


class Segment(NamedTuple):
    """Consecutive steps of one environment.

    Attributes:
        env_index: The index of the environment.
        batch: The steps, of which there is at least one.
        starts_episode: Whether the first step follows a reset.
    """

    env_index: int
    batch: TransitionBatch
    starts_episode: bool


class SegmentSource(Protocol):
    """The protocol of a source that steps several environments for each learner."""

    env_count: int

    def collect_segments(self, learner_index: LearnerIndex, length: int) -> list[Segment]:
        """Step each environment at most `length` times, under the learner's current behavior."""

    def close(self) -> None:
        """Abandon the current episodes, and release all resources until the next collection."""


class SegmentRunner(Runner):
    """Applies the update to the segments of `source`, and retains the steps that are left over."""

    def __init__(
        self, resolved: ResolvedConfig, run_state: RunState, source: SegmentSource
    ) -> None:
        if not isinstance(resolved.indexer, FiniteIndexer):
            raise ValueError(
                "n_envs and vector environments require observations that can be tabulated, got "
                f"{resolved.environment.observation_space}. Pass a single environment with "
                "n_envs=1, or discretize the observations with a wrapper."
            )
        self._state, self._learners, self._source = run_state, run_state.learners, source
        self._queues: dict[LearnerIndex, deque[Segment]] = defaultdict(deque)
        self._running_returns: dict[tuple[LearnerIndex, int], float] = {}
        weight_count = resolved.representation.weight_count
        self._max_length = max(_MAX_SEGMENT_LENGTH, weight_count // _WEIGHTS_PER_STEP)
        self._learners.reset_episodes()
        run_state.validity.record_several_environments()

    def advance(self, step_count: int, threads: int | None = None) -> None:
        for round_step_count in self._learners.split_into_rounds(step_count):
            for learner_index in self._learners.iterate_indices():
                self._advance_learner(learner_index, round_step_count)

    def close(self) -> None:
        self._source.close()

    def _advance_learner(self, index: LearnerIndex, step_count: int) -> None:
        learners, queue = self._learners, self._queues[index]
        while step_count and learners.remaining_episodes[index] and not learners.diverged[index]:
            if not queue:
                queue.extend(self._collect_segments(index))
                continue
            segment = queue.popleft()
            batch, row_count = segment.batch, min(step_count, len(segment.batch.pairs))
            end_rows, max_episodes = np.flatnonzero(batch.last), learners.remaining_episodes[index]
            if len(end_rows) >= max_episodes:
                row_count = min(row_count, int(end_rows[max_episodes - 1]) + 1)
            head, tail = map(batch.slice_rows, (slice(row_count), slice(row_count, None)))
            if len(tail.pairs):
                queue.appendleft(Segment(segment.env_index, tail, bool(head.last[-1])))
            self._learn_segment(index, segment._replace(batch=head), not len(tail.pairs))
            step_count -= row_count

    def _collect_segments(self, index: LearnerIndex) -> list[Segment]:
        source = self._source
        length = int(self._learners.steps[index]) // (_MIN_ROUNDS_PER_DOUBLING * source.env_count)
        try:
            length = min(max(length, _MIN_SEGMENT_LENGTH), self._max_length)
            return source.collect_segments(index, length)
        except BaseException:
            source.close()  # The states of the environments are now unknown.
            raise

    def _learn_segment(self, index: LearnerIndex, segment: Segment, is_complete: bool) -> None:
        batch, progress = segment.batch, self._learners.get_learner(*index).progress
        key, returns = (index, segment.env_index), progress.returns
        returns[RUNNING_RETURN] = 0 if segment.starts_episode else self._running_returns.get(key, 0)
        is_cut = is_complete and not batch.last[-1]
        self._learners.replay_batch(batch.slice_rows(slice(-1)) if is_cut else batch, index)
        self._running_returns[key] = returns[RUNNING_RETURN]
        if is_cut:  # The episode continues in a later round, so its statistics must not end here.
            self._running_returns[key] += batch.rewards[-1]
            totals = progress.counts[EPISODES], returns[RETURN_SUM]
            final_step = batch.slice_rows(slice(-1, None))._replace(last=np.ones(1, bool))
            self._learners.replay_batch(final_step, index)
            progress.counts[EPISODES], returns[RETURN_SUM] = totals
        if self._state.counts.is_counting(index[0]):
            self._state.counts.add_block(index[0], batch)
            self._state.counts.add_starts(index[0], batch.get_start_states(segment.starts_episode))
