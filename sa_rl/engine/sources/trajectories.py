"""A source of consecutive episodes of a model, under a fixed or an adaptive behavior policy.

The cursor is (state, steps elapsed in the episode, 0).
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from sa_rl._jit import kernel
from sa_rl._jit.intrinsics import unlikely
from sa_rl._jit.prefetch import prefetch_row
from sa_rl._jit.tiers import register_interpretable_kernel
from sa_rl._jit.trees import share_array
from sa_rl._util.types import Floats, Ints
from sa_rl.engine.sources.alias import (
    AliasTable,
    build_alias_table,
    compute_column,
    draw_slot,
    get_item_index,
)
from sa_rl.engine.sources.outcomes import (
    OutcomeTable,
    build_pair_outcomes,
    build_state_outcomes,
    get_outcome,
)
from sa_rl.engine.sources.presample import (
    fill_buffer,
    peek_outcome,
    prefetch_outcome,
    prefetch_state,
    take_outcome,
)
from sa_rl.engine.sources.sampler import (
    ACTION_STREAM,
    NOISE_STREAM,
    PRESAMPLE_STREAM,
    START_STREAM,
    Cursor,
    RandomDraws,
    Sampler,
    Source,
)
from sa_rl.engine.update.estimate import EstimateState, get_action_count
from sa_rl.engine.update.exploration import AdaptiveBehavior
from sa_rl.engine.update.random import generate_bits
from sa_rl.engine.update.step import Step
from sa_rl.mdp.model import FiniteMDP

_MAX_CACHED_OUTCOMES = 2**17  # Up to this many outcomes, the prefetcher costs more than it saves.


class _TrajectoryData(NamedTuple):
    outcomes: OutcomeTable
    start_table: AliasTable
    time_limit: int
    behavior: Any
    presample_buffer: np.ndarray | None


class _BehaviorKernels(NamedTuple):
    """The parts of a step that differ between fixed and adaptive behavior policies.

    Under a fixed policy, a row of the outcome table is a state, and its outcome includes the
    action. Under an adaptive policy, the action is chosen first, and a row is a pair.

    Attributes:
        precompute: `precompute(behavior, bits)` returns the action bits.
        select_row: `select_row(data, estimate, state, action_bits)` returns a row and its
            probability.
        resolve_pair: `resolve_pair(behavior, row, row_probability, outcome_pair)` returns the
            step's pair and the probability of its action.
    """

    precompute: Callable[..., Any]
    select_row: Callable[..., tuple[int, float]]
    resolve_pair: Callable[..., tuple[int, float]]


def create_trajectory_source(
    model: FiniteMDP, behavior: Floats | AdaptiveBehavior, presample_buffer: np.ndarray | None
) -> Source:
    """Return a source of the episodes of `model`.

    Args:
        model: The model to sample.
        behavior: Action probabilities of shape (n_states, n_actions), or an adaptive policy.
        presample_buffer: The result of `create_presample_buffer`, or None.
    """
    states = np.flatnonzero(model.start)
    start_table = build_alias_table(np.array([0, len(states)]), model.start[states], states)
    if isinstance(behavior, AdaptiveBehavior):
        kernels = _build_adaptive_kernels(behavior.precompute, behavior.choose)
        outcomes, setting = build_pair_outcomes(model), behavior.setting
    else:
        kernels = _FIXED_BEHAVIOR_KERNELS
        outcomes, setting = build_state_outcomes(model, behavior), share_array(behavior.reshape(-1))
    has_episodes = model.time_limit is not None or bool(model.terminated.any())
    sampler = _build_sampler(kernels, has_episodes)
    if len(model.reward) <= _MAX_CACHED_OUTCOMES:
        sampler = sampler._replace(predict_state=None)
    data = _TrajectoryData(outcomes, start_table, model.time_limit or -1, setting, presample_buffer)
    is_adaptive = isinstance(behavior, AdaptiveBehavior)
    return Source(sampler, data, is_adaptive, model.n_states, None if is_adaptive else setting)


@kernel
def _skip_action_bits(behavior: Floats, bits: Any) -> Any:
    return np.uint64(0)


@kernel
def _select_state_row(
    data: Any, estimate: EstimateState, state: int, bits: Any
) -> tuple[int, float]:
    return state, 1.0


@kernel
def _get_outcome_pair(behavior: Any, row: int, probability: float, pair: int) -> tuple[int, float]:
    return pair, behavior[np.uint64(pair)]


@kernel
def _get_row_pair(behavior: Any, row: int, probability: float, pair: int) -> tuple[int, float]:
    return row, probability


_FIXED_BEHAVIOR_KERNELS = _BehaviorKernels(_skip_action_bits, _select_state_row, _get_outcome_pair)


@cache
def _build_adaptive_kernels(
    precompute_bits: Callable[..., Any], choose_action: Callable[..., tuple[int, float]]
) -> _BehaviorKernels:
    @kernel
    def select_pair_row(
        data: Any, estimate: EstimateState, state: int, bits: Any
    ) -> tuple[int, float]:
        action, probability = choose_action(data.behavior, estimate, state, bits)
        return state * get_action_count(estimate) + action, probability

    return _BehaviorKernels(precompute_bits, select_pair_row, _get_row_pair)


@kernel
def _draw_start_state(data: _TrajectoryData, bits: Any) -> int:
    return draw_slot(data.start_table, 0, generate_bits(bits, START_STREAM))[1]


@kernel
def _count_outcome(
    data: _TrajectoryData, estimate: EstimateState, cursor: Cursor, slot: int, outcome_counts: Ints
) -> None:
    if unlikely(len(outcome_counts) > 0):
        outcome_counts[get_item_index(data.outcomes.table, slot)] += 1


@cache
def _build_sampler(kernels: _BehaviorKernels, has_episodes: bool) -> Sampler:
    """Return the sampler for `kernels`. Episode-end code is compiled only if `has_episodes`."""
    precompute_bits, select_row, resolve_pair = kernels
    is_adaptive = kernels is not _FIXED_BEHAVIOR_KERNELS

    @kernel
    def precompute_draws(data: _TrajectoryData, bits: Any) -> RandomDraws:
        action_bits = precompute_bits(data.behavior, generate_bits(bits, ACTION_STREAM))
        return RandomDraws(bits, compute_column(data.outcomes.table.width, bits), action_bits)

    @kernel
    def begin_steps(data: _TrajectoryData, cursor: Cursor, bits: Any) -> Cursor:
        fill_buffer(
            data.presample_buffer, data.outcomes.table, generate_bits(bits, PRESAMPLE_STREAM)
        )
        return _draw_start_state(data, bits) if cursor[1] == 0 else cursor[0], cursor[1], 0

    def build_draw_kernel(sample_outcome: Callable[..., tuple[int, int]]) -> Callable[..., Any]:
        @register_interpretable_kernel
        def draw_step(
            data: _TrajectoryData, estimate: EstimateState, cursor: Cursor, draws: RandomDraws
        ) -> tuple[Step, Cursor, int]:
            state, elapsed, _ = cursor
            if has_episodes and elapsed == 0:
                state = _draw_start_state(data, draws.bits)
            if is_adaptive:  # The memory access overlaps the choice of the action.
                prefetch_state(data.presample_buffer, state, get_action_count(estimate))
            row, probability = select_row(data, estimate, state, draws.action_bits)
            slot, next_state = sample_outcome(
                data.presample_buffer, data.outcomes.table, row, draws
            )
            pair, reward, terminated = get_outcome(data.outcomes, slot)
            pair, probability = resolve_pair(data.behavior, row, probability, pair)
            terminated = has_episodes & terminated
            last = terminated | (has_episodes & (elapsed + 1 == data.time_limit))
            noise = generate_bits(draws.bits, NOISE_STREAM)
            step = Step(state, pair, reward, next_state, terminated, last, probability, True, noise)
            return step, (next_state, 0 if last else elapsed + 1, 0), slot

        return draw_step

    peek_step = build_draw_kernel(peek_outcome)

    @kernel
    def predict_state(
        data: _TrajectoryData,
        estimate: EstimateState,
        cursor: Cursor,
        draws: tuple[RandomDraws, RandomDraws],
        outcome_counts: Ints,
    ) -> tuple[int, Cursor]:
        step, cursor, slot = peek_step(data, estimate, cursor, draws[0])
        prefetch_row(data.outcomes.records, slot)
        if is_adaptive:
            prefetch_state(data.presample_buffer, step.next_state, get_action_count(estimate))
        else:
            prefetch_outcome(data.presample_buffer, data.outcomes.table, step.next_state, draws[1])
        if len(outcome_counts):
            prefetch_row(outcome_counts, slot)
        return step.next_state, cursor

    take_step = build_draw_kernel(take_outcome)
    return Sampler(
        take_step, precompute_draws, begin_steps, _count_outcome, predict_state, has_episodes
    )
