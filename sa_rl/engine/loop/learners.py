"""The mutable state of all runs and agents, and the operations on it that Python calls."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from sa_rl._jit.trees import StackMemo, get_learner_view, is_stacked, stack_trees, walk_tree
from sa_rl._util.types import Bools, Floats, Ints
from sa_rl.engine.loop import progress
from sa_rl.engine.loop.averaging import AveragingState
from sa_rl.engine.loop.inner_loop import Learner
from sa_rl.engine.loop.interpreter import interpret_steps, should_interpret
from sa_rl.engine.loop.outer_loop import (
    NO_OUTCOME_COUNTS,
    LoopSchedule,
    compile_averaging,
    prepare_loop,
)
from sa_rl.engine.loop.threads import MIN_SECONDS_PER_STEP, count_available_threads, distribute_runs
from sa_rl.engine.sources.batches import TransitionBatch, create_batch_source
from sa_rl.engine.update.estimate import DIVERGENCE_THRESHOLD, LAST_ERROR
from sa_rl.engine.update.random import generate_stream_keys
from sa_rl.engine.update.traces import clear_trace
from sa_rl.engine.update.windows import Window

_MAX_TOTAL_WEIGHTS = 10**9
_DEFAULT_SCHEDULE = LoopSchedule()


class DivergenceError(ArithmeticError):
    """Raised when the error of an update is NaN, or at least 1e100 in absolute value.

    Attributes:
        run: The index of the run that diverged first.
        step: The step at which it diverged.
        remedy: The advice that ends the message.
    """

    def __init__(self, run: int, step: int, remedy: str = "Use a smaller stepsize.") -> None:
        super().__init__(run, step, remedy)
        self.run, self.step, self.remedy = run, step, remedy

    def __str__(self) -> str:
        return (
            f"Run {self.run} diverged at step {self.step:,}: the error of an update was NaN or at "
            f"least {DIVERGENCE_THRESHOLD:g} in absolute value. {self.remedy}"
        )


class Learners:
    """The learners of `n_runs` independent runs. Each run has one agent for each template.

    Attributes:
        update: The update kernel.
        state: A stacked `Learner`, whose writable arrays have the leading axes (run, agent).
        federation: The averaging state if the agents average every `sync_every` steps, else None.
    """

    def __init__(
        self,
        update: Callable[..., None],
        templates: Sequence[Learner],
        n_runs: int,
        seed: int,
        sync_every: int | None = None,
    ) -> None:
        self.update, self.n_runs, self.n_agents = update, n_runs, len(templates)
        weight_count = len(templates[0].estimate.read)
        if n_runs * self.n_agents * weight_count > _MAX_TOTAL_WEIGHTS:
            raise ValueError(
                f"{n_runs * self.n_agents:,} learners of {weight_count:,} weights each exceed the "
                f"limit of {_MAX_TOTAL_WEIGHTS:,} weights. Reduce n_runs, or use features."
            )
        self._stack_memo: StackMemo = {}
        self.state: Learner = self.stack_templates(templates)
        self.state.progress.key[..., 0] = generate_stream_keys(seed, n_runs, self.n_agents)
        self.federation = None
        if sync_every is not None and self.n_agents > 1:
            template = AveragingState(sync_every, np.zeros((3, weight_count)), np.zeros(1))
            self.federation = stack_trees([template], n_runs, {})
        self._batch_loop: Callable[..., None] | None = None

    def stack_templates(self, templates: Sequence[Any]) -> Any:
        """Stack `templates`, one for each agent, reusing the arrays that `state` already has."""
        return stack_trees(templates, self.n_runs, self._stack_memo)

    def iterate_indices(self) -> Iterator[tuple[int, int]]:
        """Iterate over the (run, agent) index of every learner."""
        return np.ndindex(self.n_runs, self.n_agents)

    def get_learner(self, run: int, agent: int) -> Learner:
        """Return a view of the state of the learner at index (`run`, `agent`)."""
        return get_learner_view(self.state, run, agent)

    def get_state_arrays(self) -> dict[str, np.ndarray]:
        """Return each array that training changes, once, by its dotted path in `state`."""
        arrays_by_id: dict[int, tuple[str, np.ndarray]] = {}
        saved_progress = self.state.progress._replace(episode_limit=None)  # type: ignore[arg-type]
        for path, leaf in walk_tree(self.state._replace(params=None, progress=saved_progress)):
            if is_stacked(leaf):
                arrays_by_id.setdefault(id(leaf), (path, leaf))
        return dict(arrays_by_id.values())

    @property
    def steps(self) -> Ints:
        """The number of steps taken, by run and agent."""
        return self.state.progress.counts[..., progress.STEPS]

    @property
    def episodes(self) -> Ints:
        """The number of finished episodes, by run and agent."""
        return self.state.progress.counts[..., progress.EPISODES]

    @property
    def cursors(self) -> Ints:
        """The three integers of the position in the source, by run and agent."""
        return self.state.progress.counts[..., progress.CURSOR :]

    @property
    def return_sums(self) -> Floats:
        """The sum of the undiscounted returns of the finished episodes, by run and agent."""
        return self.state.progress.returns[..., progress.RETURN_SUM]

    @property
    def diverged(self) -> Bools:
        """Whether each learner has diverged, by run and agent."""
        return ~(self.state.estimate.clock[..., LAST_ERROR] < DIVERGENCE_THRESHOLD)

    @property
    def remaining_episodes(self) -> Ints:
        """The number of episodes until the episode limit, by run and agent."""
        return self.state.progress.episode_limit[..., 0] - self.episodes

    @property
    def has_episode_limit(self) -> bool:
        return bool(self.state.progress.episode_limit[0, 0, 0] != progress.NO_LIMIT)

    def limit_episodes(self, episode_count: int | None) -> None:
        """Stop each learner after `episode_count` more episodes. None removes the limit."""
        limit = progress.NO_LIMIT if episode_count is None else self.episodes + episode_count
        self.state.progress.episode_limit[..., 0] = limit

    def replay_batch(
        self,
        batch: TransitionBatch,
        learner_index: tuple[int, int] | None = None,
        threads: int | None = 1,
    ) -> None:
        """Apply the update to each step of `batch`, in one (run, agent) or by default in all.

        All runs are divided among at most `threads` threads, or one for each core if it is None.
        """
        source, n_steps = create_batch_source(batch), len(batch.pairs)
        if self._batch_loop is None:
            if should_interpret(self.update, source, self.state, n_steps):
                indices = None if learner_index is None else [learner_index]
                interpret_steps(self.update, source, self.state, n_steps, indices=indices)
                return
            entry_point = prepare_loop(self.update, source, self.state, _DEFAULT_SCHEDULE)
            self._batch_loop = entry_point.machine_code
        loop = partial(
            self._batch_loop, self.state, source.data, *_DEFAULT_SCHEDULE, NO_OUTCOME_COUNTS
        )
        if learner_index is not None:
            loop(*((index, index + 1) for index in learner_index), n_steps)
            return
        distribute_runs(
            lambda runs: loop(runs, (0, self.n_agents), n_steps),
            self.n_runs,
            threads or count_available_threads(),
            MIN_SECONDS_PER_STEP * n_steps * self.steps.size,
        )

    def split_into_rounds(self, n_steps: int) -> Iterator[int]:
        """Yield step counts that sum to `n_steps`, and average the agents after each round.

        The caller must advance every learner by each count before it requests the next.
        """
        averaging = self.federation
        if averaging is None:
            yield n_steps
            return
        average_run = compile_averaging(averaging, self.state.estimate)
        while n_steps > 0:
            steps_to_average = averaging.period - int(self.steps.max()) % averaging.period
            yield min(n_steps, steps_to_average)
            if steps_to_average <= n_steps:
                for run in range(self.n_runs):
                    average_run(averaging, self.state.estimate, run)
            n_steps -= steps_to_average

    def reset_episode(self, run: int, agent: int) -> None:
        """Clear the trace, windows, cursor and episode return of learner (`run`, `agent`)."""
        learner = self.get_learner(run, agent)
        clear_trace(learner.estimate)
        for _, node in walk_tree(learner.memory):
            if isinstance(node, Window):
                node.extent[:] = 0
        learner.progress.counts[progress.CURSOR :] = 0
        learner.progress.returns[progress.RUNNING_RETURN] = 0.0

    def reset_episodes(self) -> None:
        """Call `reset_episode` for every learner, which discards its current episode."""
        for learner_index in self.iterate_indices():
            self.reset_episode(*learner_index)

    def find_first_divergence(self) -> tuple[int, int] | None:
        """Return (run, step) of the earliest divergence, or None if no run has diverged."""
        if not self.diverged.any():
            return None
        steps = np.where(self.diverged, self.steps, progress.NO_LIMIT).min(axis=1)
        return int(steps.argmin()), int(steps.min())
