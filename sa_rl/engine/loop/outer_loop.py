"""The compiled entry points: the loop over runs, rounds and agents, and a single live step."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from sa_rl._jit import kernel
from sa_rl._jit.compilation import EntryPoint, compile_entry_point
from sa_rl._jit.trees import get_learner_view, infer_type
from sa_rl._util.types import Ints
from sa_rl.engine.loop.averaging import AveragingState, average_weights
from sa_rl.engine.loop.inner_loop import Learner, build_advance_kernel, get_learner_context
from sa_rl.engine.loop.prefetcher import LOOKAHEAD_STEPS, Prefetcher, build_prefetch_kernel
from sa_rl.engine.loop.progress import STEPS
from sa_rl.engine.sources.batches import draw_single_transition
from sa_rl.engine.sources.sampler import Sampler, Source
from sa_rl.engine.update.estimate import EstimateState, has_diverged
from sa_rl.engine.update.exploration import AdaptiveBehavior
from sa_rl.engine.update.random import generate_bits

NO_OUTCOME_COUNTS = np.zeros((0, 1, 0), np.int64)
NO_TRANSITION = (0, 0, 0.0, 0, False, False, 1.0)


class LoopSchedule(NamedTuple):
    """The work that the loop does between steps. By default, it completes one run at a time."""

    averaging: AveragingState | None = None
    prefetcher: Prefetcher | None = None


def prepare_loop(
    update: Callable[..., None],
    source: Source,
    learners: Learner,
    schedule: LoopSchedule,
    interleaved_runs: int = 1,
) -> EntryPoint:
    """Return `loop(learners, data, *schedule, outcome_counts, runs, agents, n_steps)`.

    `runs` and `agents` are (start, stop) pairs. A run counts its outcomes if `outcome_counts` has
    a row for it. Interleaving requires the default schedule, no episode limit, and a number of
    runs that is a multiple of `interleaved_runs`.
    """
    advance = build_advance_kernel(update, source.sampler, interleaved_runs)
    prefetch_steps = build_prefetch_kernel(source.sampler)
    state_types = map(infer_type, (learners, source.data, *schedule))
    return _specialize_loop(advance, prefetch_steps, interleaved_runs, *state_types)


@cache
def _build_context_getter(run_count: int) -> Callable[..., Any]:
    """Return the kernel that gets the contexts of `run_count` consecutive runs, nested in pairs."""
    if run_count == 1:
        return get_learner_context
    get_half, half_count = _build_context_getter(run_count // 2), run_count // 2

    @kernel
    def get_contexts(learners: Learner, data: Any, counts: Ints, run: int, agent: int) -> Any:
        first_half = get_half(learners, data, counts, run, agent)
        return first_half, get_half(learners, data, counts, run + half_count, agent)

    return get_contexts


@cache
def _specialize_loop(
    advance: Callable[..., None],
    prefetch_steps: Callable[..., None],
    interleaved_runs: int,
    *state_types: Any,
) -> EntryPoint:
    get_contexts = _build_context_getter(interleaved_runs)

    def run_loop(
        learners: Learner,
        data: Any,
        averaging: AveragingState | None,
        prefetcher: Prefetcher | None,
        outcome_counts: Ints,
        runs: tuple[int, int],
        agents: tuple[int, int],
        n_steps: int,
    ) -> None:
        group_size = interleaved_runs if prefetcher is None else prefetcher.group_size
        for first_run in range(runs[0], runs[1], group_size):
            group = range(first_run, min(first_run + group_size, runs[1]), interleaved_runs)
            remaining_steps = n_steps
            while remaining_steps > 0:
                count, steps_to_average = remaining_steps, 0
                if averaging is not None:
                    elapsed = learners.progress.counts[first_run, 0, STEPS]
                    steps_to_average = averaging.period - elapsed % averaging.period
                    count = min(count, steps_to_average)
                if prefetcher is not None:
                    count = min(count, LOOKAHEAD_STEPS)
                    prefetch_steps(
                        learners, data, outcome_counts, group, count, prefetcher.addresses
                    )
                for run in group:
                    for agent in range(agents[0], agents[1]):
                        advance(get_contexts(learners, data, outcome_counts, run, agent), count)
                    # Numba resolves only a separate test for None at compile time.
                    if averaging is not None:  # noqa: SIM102
                        if count == steps_to_average:
                            average_weights(averaging, learners.estimate, run)
                remaining_steps -= count

    other_types = map(infer_type, (NO_OUTCOME_COUNTS, (0, 0), (0, 0), 0))
    return EntryPoint(run_loop, *state_types, *other_types)


def compile_averaging(averaging: AveragingState, estimates: EstimateState) -> Callable[..., None]:
    """Return `average_weights`, compiled, for rounds whose steps are taken from Python."""
    return _specialize_averaging(infer_type(averaging), infer_type(estimates))


@cache
def _specialize_averaging(*state_types: Any) -> Callable[..., None]:
    def average_run(averaging: AveragingState, estimates: EstimateState, run: int) -> None:
        average_weights(averaging, estimates, run)

    return compile_entry_point(average_run, *state_types, infer_type(0))


def compile_live_step(
    update: Callable[..., None], behavior: AdaptiveBehavior, learners: Learner
) -> Callable[..., tuple[int, float]]:
    """Return `live_step((learners, setting), run, agent, transition, n_steps, state)`, compiled.

    It applies `update` to `transition` if `n_steps` is 1, and skips that if it is 0. It returns
    the action to take in `state` and its probability. The action is −1 if the run has diverged.
    """
    advance = build_advance_kernel(update, Sampler(draw_single_transition))
    state_type = infer_type((learners, behavior.setting))
    return _specialize_live_step(advance, behavior.precompute, behavior.choose, state_type)


@cache
def _specialize_live_step(
    advance: Callable[..., None],
    precompute_bits: Callable[..., Any],
    choose_action: Callable[..., Any],
    state_type: Any,
) -> Callable[..., Any]:
    def take_live_step(
        stacked_state: tuple[Learner, Any],
        run: int,
        agent: int,
        transition: tuple[Any, ...],
        n_steps: int,
        state: int,
    ) -> tuple[int, float]:
        learner, setting = get_learner_view(stacked_state, run, agent)
        progress = learner.progress
        advance((learner, transition, progress.counts[:0]), n_steps)
        bits = precompute_bits(setting, generate_bits(~progress.key[0], progress.counts[STEPS]))
        action, probability = choose_action(setting, learner.estimate, state, bits)
        return -1 if has_diverged(learner.estimate) else action, probability

    other_types = map(infer_type, (0, 0, NO_TRANSITION, 0, 0))
    return compile_entry_point(take_live_step, state_type, *other_types)
