"""The loop over steps, for any update and any source.

Each step mostly waits for the result of the previous one. The loop can therefore interleave the
steps of two or four independent runs, which the processor executes in parallel.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from sa_rl._jit import kernel
from sa_rl._jit.intrinsics import unlikely
from sa_rl._jit.kernels import allow_allocation
from sa_rl._jit.registers import (
    FRAME_BUFFER_SIZE,
    allocate_frame_buffer,
    copy_from_frame,
    copy_to_frame,
)
from sa_rl._jit.trees import get_learner_view
from sa_rl._util.stored_keys import declare_stored_keys
from sa_rl._util.types import Ints
from sa_rl.engine.loop.progress import CURSOR, EPISODES, RETURN_SUM, RUNNING_RETURN, STEPS, Progress
from sa_rl.engine.sources.sampler import Cursor, RandomDraws, Sampler
from sa_rl.engine.update.estimate import EstimateState, expose_aliasing, has_diverged
from sa_rl.engine.update.random import generate_bits

MAX_INTERLEAVED_RUNS = 4
_BLOCK_SIZE = FRAME_BUFFER_SIZE // MAX_INTERLEAVED_RUNS  # Steps whose draws are computed together.


@declare_stored_keys(estimate="estimate", memory="memory", progress="progress")
class Learner(NamedTuple):
    """The state of one agent in one run: its update's first three arguments, and its progress."""

    params: Any
    estimate: EstimateState
    memory: Any
    progress: Progress


type LearnerContext = tuple[Learner, Any, Ints]
"""A learner, its source's data, and its outcome counts, which are empty if it keeps none."""


class _Position(NamedTuple):
    """The part of a learner's progress that stays in registers during the loop."""

    cursor: Cursor
    episode_return: float


class _StepKernels(NamedTuple):
    """The kernels that advance one `LearnerContext`, or a nested pair of them.

    Attributes:
        load: `load(context)` returns the position, and whether the learner must stop.
        precompute: `precompute(context, buffers, offset, elapsed, count)` writes the draws of
            `count` steps to `buffers`, which has one array for each field of `RandomDraws`.
        step: `step(context, position, buffers, offset)` takes one step, and returns the same as
            `load`.
        store: `store(context, position, n_steps)` writes the position back to the progress.
    """

    load: Callable[..., tuple[Any, bool]]
    precompute: Callable[..., None]
    step: Callable[..., tuple[Any, bool]]
    store: Callable[..., None]


@kernel
def get_learner_context(
    learners: Learner, data: Any, outcome_counts: Ints, run: int, agent: int
) -> LearnerContext:
    """Return the views of `learners`, `data` and `outcome_counts` for (`run`, `agent`)."""
    learner, learner_data = get_learner_view((learners, data), run, agent)
    outcome_count = outcome_counts.shape[2] if run < len(outcome_counts) else 0
    return learner, learner_data, get_learner_view(outcome_counts, run, 0)[:outcome_count]


@kernel
def _has_reached_episode_limit(progress: Progress) -> bool:
    return progress.counts[EPISODES] >= progress.episode_limit[0]


@kernel
def _store_position(context: LearnerContext, position: _Position, n_steps: int) -> None:
    _, counts, returns = context[0].progress[:3]
    counts[CURSOR], counts[CURSOR + 1], counts[CURSOR + 2] = position.cursor
    counts[STEPS] += n_steps
    returns[RUNNING_RETURN] = position.episode_return


@cache
def _build_sampler_kernels(sampler: Sampler) -> tuple[Callable[..., Any], Callable[..., None]]:
    """Return `load` and `precompute`, which all updates share so that they compile once."""
    begin_steps, precompute_draws = sampler.begin, sampler.precompute

    @kernel
    def load_position(context: LearnerContext) -> tuple[_Position, bool]:
        (_, estimate, _, progress), data, _ = context
        key, counts, returns = progress[:3]
        cursor = counts[CURSOR], counts[CURSOR + 1], counts[CURSOR + 2]
        cursor = begin_steps(data, cursor, generate_bits(key[0], counts[STEPS]))
        must_stop = _has_reached_episode_limit(progress) or has_diverged(estimate)
        return _Position(cursor, returns[RUNNING_RETURN]), must_stop

    @kernel
    def precompute_block(
        context: LearnerContext, buffers: Any, offset: int, elapsed: int, count: int
    ) -> None:
        progress, data = context[0].progress, context[1]
        key, first_step = progress.key[0], progress.counts[STEPS] + elapsed
        for i in range(count):  # The iterations are independent, so this loop vectorizes.
            index = np.uint64(offset + i)
            draws = precompute_draws(data, generate_bits(key, first_step + i))
            buffers[0][index], buffers[1][index], buffers[2][index] = draws

    return load_position, precompute_block


@cache
def _build_single_kernels(update: Callable[..., None], sampler: Sampler) -> _StepKernels:
    draw_step, finish_step, has_episodes = sampler.draw, sampler.finish_step, sampler.has_episodes

    @kernel
    def take_step(
        context: LearnerContext, position: _Position, buffers: Any, offset: int
    ) -> tuple[_Position, bool]:
        (params, frame_estimate, memory, progress), data, outcome_counts = context
        estimate = expose_aliasing(frame_estimate.in_place, frame_estimate)
        index = np.uint64(offset)
        draws = RandomDraws(buffers[0][index], buffers[1][index], buffers[2][index])
        step, cursor, outcome = draw_step(data, estimate, position.cursor, draws)
        update(params, estimate, memory, step)
        episode_return = position.episode_return + step.reward if has_episodes else 0.0
        must_stop = has_diverged(estimate)
        finish_step(data, estimate, cursor, outcome, outcome_counts)
        if step.last:
            progress.returns[RETURN_SUM] += episode_return
            progress.counts[EPISODES] += 1
            episode_return, must_stop = 0.0, must_stop or _has_reached_episode_limit(progress)
        return _Position(cursor, episode_return), must_stop

    return _StepKernels(*_build_sampler_kernels(sampler), take_step, _store_position)


def _interleave_kernels(kernels: _StepKernels, run_count: int) -> _StepKernels:
    """Return kernels for two groups of `run_count` runs, which alternate and stop together."""
    load_group, precompute_group, step_group, store_group = kernels
    stride = run_count * _BLOCK_SIZE

    @kernel
    def load_pair(contexts: Any) -> tuple[Any, bool]:
        first, first_stops = load_group(contexts[0])
        second, second_stops = load_group(contexts[1])
        return (first, second), first_stops | second_stops

    @kernel
    def precompute_pair(contexts: Any, buffers: Any, offset: int, elapsed: int, count: int) -> None:
        precompute_group(contexts[0], buffers, offset, elapsed, count)
        precompute_group(contexts[1], buffers, offset + stride, elapsed, count)

    @kernel
    def step_two_groups(
        contexts: Any, positions: Any, buffers: Any, offset: int
    ) -> tuple[Any, bool]:
        first, first_stops = step_group(contexts[0], positions[0], buffers, offset)
        second, second_stops = step_group(contexts[1], positions[1], buffers, offset + stride)
        return (first, second), first_stops | second_stops

    @kernel
    def store_pair(contexts: Any, positions: Any, n_steps: int) -> None:
        store_group(contexts[0], positions[0], n_steps)
        store_group(contexts[1], positions[1], n_steps)

    return _StepKernels(load_pair, precompute_pair, step_two_groups, store_pair)


@cache
def _build_kernels(update: Callable[..., None], sampler: Sampler, run_count: int) -> _StepKernels:
    if run_count == 1:
        return _build_single_kernels(allow_allocation(update), sampler)
    return _interleave_kernels(_build_kernels(update, sampler, run_count // 2), run_count // 2)


@cache
def build_advance_kernel(
    update: Callable[..., None], sampler: Sampler, interleaved_runs: int = 1
) -> Callable[..., None]:
    """Return the kernel `advance(contexts, n_steps)`, which draws steps and applies `update`.

    For 1, 2 or 4 `interleaved_runs`, `contexts` is a `LearnerContext`, a pair, or a pair of pairs.
    The kernel stops early if a learner reaches its episode limit or diverges.
    """
    load_positions, precompute_block, take_step, store_positions = _build_kernels(
        update, sampler, interleaved_runs
    )

    @kernel
    def advance_learners(contexts: Any, n_steps: int) -> None:
        positions, must_stop = load_positions(contexts)
        frame_contexts = copy_to_frame(contexts)
        buffers = allocate_frame_buffer(), allocate_frame_buffer(), allocate_frame_buffer()
        elapsed = 0
        while elapsed < n_steps and not must_stop:
            count = min(n_steps - elapsed, _BLOCK_SIZE)
            precompute_block(frame_contexts, buffers, 0, elapsed, count)
            for offset in range(count):
                positions, must_stop = take_step(frame_contexts, positions, buffers, offset)
                if unlikely(must_stop):
                    count = offset + 1
                    break
            elapsed += count
        copy_from_frame(frame_contexts, contexts)
        store_positions(contexts, positions, elapsed)

    return advance_learners
