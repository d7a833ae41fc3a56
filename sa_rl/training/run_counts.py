"""The transition counts of each run, for certificates and adjustments."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sa_rl._util.types import Ints
from sa_rl.bounds.transition_counts import TransitionCounts
from sa_rl.engine.sources.batches import TransitionBatch
from sa_rl.engine.sources.observations import FiniteIndexer
from sa_rl.mdp.model import FiniteMDP
from sa_rl.training.dataset.state import DatasetState
from sa_rl.training.resolution import ResolvedConfig


@dataclass
class EpisodeEndings:
    """Counts of live steps, terminations and truncations since agent creation or loading."""

    step_count: int = 0
    termination_count: int = 0
    truncation_count: int = 0
    has_reward: bool = False

    def add_block(self, block: TransitionBatch) -> None:
        """Count the steps and episode endings of `block`."""
        self.step_count += len(block.pairs)
        self.termination_count += int(block.terminated.sum())
        self.truncation_count += int((block.last > block.terminated).sum())
        self.has_reward |= bool(block.rewards.any())


class RunCounts:
    """The transition counts of the first runs.

    Attributes:
        certified_run_count: The number of runs that can be certified.
        observed: The counts of live steps, for those runs, or for all if an adjustment reads them.
        outcome_counts: Their counts of the model's outcomes, which the compiled loop increments.
        start_counts: Without a model, the number of episodes of each certified run that started in
            each state.
        endings: The episode endings, which are counted at gamma = 1 without a model.
        dataset: The state that holds the counts of the datasets.
    """

    def __init__(self, resolved: ResolvedConfig, dataset: DatasetState) -> None:
        environment, indexer = resolved.environment, resolved.indexer
        is_countable = resolved.algorithm.discounted and isinstance(indexer, FiniteIndexer)
        n_runs = self.certified_run_count = resolved.config.certified_runs if is_countable else 0
        self._model = environment.model
        n_outcomes = 0 if self._model is None or environment.is_live else len(self._model.reward)
        if isinstance(indexer, FiniteIndexer) and resolved.needs_counts_of_every_run:
            n_runs = resolved.config.n_runs
        self.outcome_counts = np.zeros((n_runs, 1, n_outcomes), np.int64)
        self.observed = [TransitionCounts(*indexer.legal.shape) for _ in range(n_runs)]
        state_count = len(indexer.legal) if self._model is None else 0
        self.start_counts = np.zeros((self.certified_run_count, state_count), np.int64)
        self.endings = EpisodeEndings()
        self._counts_endings = resolved.config.has_unbounded_sum and self._model is None
        self.dataset = dataset

    def is_counting(self, run: int) -> bool:
        """Return whether `add_block` must receive the live steps of `run`."""
        return run < len(self.observed) or self._counts_endings

    def add_block(self, run: int, block: TransitionBatch) -> None:
        """Count the live steps in `block` for `run`."""
        if run < len(self.observed):
            self.observed[run].add(block.pairs, block.next_states, block.rewards, block.terminated)
        if self._counts_endings:
            self.endings.add_block(block)

    def add_starts(self, run: int, states: Ints) -> None:
        """Count `states`, each of which is an independent draw of `reset`, as episode starts."""
        if run < len(self.start_counts) and self._model is None:
            np.add.at(self.start_counts[run], states, 1)

    def create_recorder(self, run: int) -> Callable[[TransitionBatch], None]:
        """Return a function that counts the steps and the episode starts of one environment.

        It takes consecutive blocks, the first of which directly follows a reset.
        """
        is_at_start = True

        def record_block(block: TransitionBatch) -> None:
            nonlocal is_at_start
            self.add_block(run, block)
            is_first = np.append(is_at_start, block.last)
            self.add_starts(run, block.states[is_first[:-1]])
            is_at_start = bool(is_first[-1])

        return record_block

    def restore_start_counts(self, counts: np.ndarray) -> None:
        """Restore `start_counts` from `counts`, or raise ValueError if `counts` is invalid."""
        expected_shape = self.start_counts.shape
        if counts.shape != expected_shape or counts.dtype != np.int64 or (counts < 0).any():
            raise ValueError(
                f"The saved start_counts must be non-negative integers of shape {expected_shape}, "
                f"got shape {counts.shape} and dtype {counts.dtype}. Save the agent again."
            )
        self.start_counts[...] = counts

    def restore_outcome_counts(self, counts: np.ndarray) -> None:
        """Restore saved `counts` of the model's outcomes, even if it is now stepped live."""
        if counts.shape == self.outcome_counts.shape:
            self.outcome_counts[...] = counts
        elif counts.size:
            self.observed = [
                self._add_outcome_counts(self.observed[run], row[0])
                for run, row in enumerate(counts)
            ]

    def build_empirical_model(self, run: int, min_count: int = 1) -> FiniteMDP | None:
        """Build the model of the frequencies that `run` has observed, or None if it has none.

        A pair that was never sampled is illegal in it. One with fewer than `min_count` samples
        terminates the episode. Episodes start uniformly among the states that were acted in.
        """
        counts = self.get_counts(run)
        if not len(counts):
            return None
        rows = counts.to_arrays()
        pair_counts = counts.count_pairs().take(rows["pairs"])
        states, actions = np.divmod(rows["pairs"], counts.n_actions)
        return FiniteMDP.from_outcomes(
            states,
            actions,
            rows["counts"] / pair_counts,
            rows["next_states"],
            rows["reward_sum"] / rows["counts"],
            rows["terminated"] | (pair_counts < min_count),
            n_states=counts.n_states,
            n_actions=counts.n_actions,
            estimated=True,
        )

    def get_counts(self, run: int) -> TransitionCounts:
        """Return the transition counts of `run`, summed over `learn` and the datasets."""
        return self.dataset.add_counts_to(self.get_online_counts(run))

    def get_online_counts(self, run: int) -> TransitionCounts:
        """Return the transition counts that `run` collected in `learn`, excluding datasets."""
        if run >= len(self.outcome_counts):
            return self.observed[run]
        return self._add_outcome_counts(self.observed[run], self.outcome_counts[run, 0])

    def _add_outcome_counts(
        self, observed: TransitionCounts, counts: np.ndarray
    ) -> TransitionCounts:
        model, indices = self._model, np.flatnonzero(counts)
        if model is None or not len(indices):
            return observed
        total = TransitionCounts.from_arrays(
            observed.n_states, observed.n_actions, observed.to_arrays()
        )
        outcomes = model.outcome_pair, model.next_state, model.reward, model.terminated
        total.add(*(column[indices] for column in (*outcomes, counts)))
        return total
