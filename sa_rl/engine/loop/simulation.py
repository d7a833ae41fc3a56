"""The runner that advances all runs on a compiled source, on several threads."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from sa_rl.engine.loop.inner_loop import MAX_INTERLEAVED_RUNS
from sa_rl.engine.loop.interpreter import interpret_steps, should_interpret
from sa_rl.engine.loop.learners import Learners
from sa_rl.engine.loop.outer_loop import NO_OUTCOME_COUNTS, LoopSchedule, prepare_loop
from sa_rl.engine.loop.prefetcher import create_prefetcher
from sa_rl.engine.loop.threads import MIN_SECONDS_PER_STEP, count_available_threads, distribute_runs
from sa_rl.engine.sources.sampler import Source

# Interleaving compiles the loop again, so it requires this many runs or this much training time.
_MIN_RUNS_TO_INTERLEAVE = 64
_MIN_SECONDS_TO_INTERLEAVE = 3.0


class Simulation:
    """Advances learners on compiled sources.

    Args:
        learners: The learners to advance.
        sources: One source for each agent. They may differ only in the values of their arrays.
        outcome_counts: `outcome_counts[run, 0, outcome]` is incremented for each sampled outcome
            of the model. Runs beyond its length are not counted.
        reads_behavior_table: True if the update reads `Step.chance`, which is then prefetched.
        has_short_calls: True if each call takes too few steps to benefit from interleaving.
    """

    def __init__(
        self,
        learners: Learners,
        sources: Sequence[Source],
        outcome_counts: np.ndarray = NO_OUTCOME_COUNTS,
        reads_behavior_table: bool = False,
        has_short_calls: bool = False,
    ) -> None:
        self._learners, self._outcome_counts = learners, outcome_counts
        data = learners.stack_templates([source.data for source in sources])
        source = self._source = sources[0]._replace(data=data)
        self._schedule, self._max_interleaved_runs = LoopSchedule(), 1
        if learners.federation is not None:
            self._schedule = LoopSchedule(averaging=learners.federation)
        elif source.sampler.predict_state:
            tables = learners.state, source.behavior_table if reads_behavior_table else None
            self._schedule = LoopSchedule(prefetcher=create_prefetcher(tables, source.n_states))
        elif not has_short_calls:
            # Such a step depends on the entire previous update, and not only on its next state.
            has_long_latency = source.is_adaptive or learners.state.estimate.dense is not None
            max_runs = MAX_INTERLEAVED_RUNS if has_long_latency else 2
            self._max_interleaved_runs = math.gcd(learners.n_runs, max_runs)
        self._loops: dict[int, Callable[..., None]] = {}
        self._elapsed_seconds, self._elapsed_steps = 0.0, 0

    def advance(self, n_steps: int, threads: int | None = None) -> None:
        """Take `n_steps` steps in every run. The result does not depend on `threads`."""
        learners, threads = self._learners, threads or count_available_threads()
        interleaved_runs = self._choose_interleaving(threads)
        if interleaved_runs not in self._loops:
            job = learners.update, self._source, learners.state, n_steps
            if all(task is None for task in self._schedule) and should_interpret(*job):
                interpret_steps(*job, self._outcome_counts)
                return
            self._loops[interleaved_runs] = prepare_loop(
                learners.update, self._source, learners.state, self._schedule, interleaved_runs
            ).machine_code
        start_time = time.perf_counter()
        self._distribute_runs(n_steps, threads, interleaved_runs)
        self._elapsed_seconds += time.perf_counter() - start_time
        self._elapsed_steps += n_steps

    def close(self) -> None:
        """Do nothing, because sampling a model creates no environment instances."""

    def _estimate_seconds(self, n_steps: int) -> float:
        """Return the expected duration of `n_steps`, from earlier calls if there are any."""
        learners = self._learners
        if self._elapsed_steps:
            return n_steps * self._elapsed_seconds / self._elapsed_steps
        # The first call also takes the tables' page faults and fills the presample buffers.
        total_steps = n_steps * learners.n_runs * learners.n_agents
        return MIN_SECONDS_PER_STEP * (total_steps + learners.state.estimate.read.size)

    def _choose_interleaving(self, threads: int) -> int:
        """Return the number of runs to interleave: 1, 2 or 4."""
        n_runs, interleaved_runs = self._learners.n_runs, self._max_interleaved_runs
        is_small = (
            n_runs < _MIN_RUNS_TO_INTERLEAVE and self._elapsed_seconds < _MIN_SECONDS_TO_INTERLEAVE
        )
        if is_small or self._learners.has_episode_limit:
            return 1
        while interleaved_runs > 1 and interleaved_runs * threads > n_runs:
            interleaved_runs //= 2
        return interleaved_runs

    def _distribute_runs(self, n_steps: int, threads: int, interleaved_runs: int) -> None:
        learners, schedule = self._learners, self._schedule
        loop = partial(self._loops[interleaved_runs], learners.state, self._source.data, *schedule)
        distribute_runs(
            lambda runs: loop(self._outcome_counts, runs, (0, learners.n_agents), n_steps),
            learners.n_runs,
            threads,
            self._estimate_seconds(n_steps),
            interleaved_runs,
            1 if schedule.prefetcher is None else schedule.prefetcher.group_size,
        )


def advance_uncompiled(learners: Learners, source: Source, n_steps: int) -> None:
    """Advance `learners` by `n_steps` steps of `source` in Python, with bounds checks."""
    data = learners.stack_templates([source.data] * learners.n_agents)
    interpret_steps(learners.update, source._replace(data=data), learners.state, n_steps)
