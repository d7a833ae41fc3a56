"""A source that calls the user's compiled `step` and `reset` functions.

The cursor is (state, steps elapsed in the episode, 0). Each call of a function gets a generator
that is seeded from the step's random bits, so the cursor is all the state that must be saved.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from sa_rl._jit import kernel
from sa_rl._jit.generator import create_generator
from sa_rl._jit.integer_tuples import Element, convert_to_components, read_element
from sa_rl._jit.intrinsics import unlikely
from sa_rl._jit.trees import share_array
from sa_rl._jit.user_functions import convert_to_kernel
from sa_rl._util.types import Bools, Ints
from sa_rl.engine.sources.batches import TransitionBatch, allocate_batch
from sa_rl.engine.sources.sampler import (
    ACTION_STREAM,
    NOISE_STREAM,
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
from sa_rl.envs.simulator import Simulator, convert_to_element
from sa_rl.mdp.spaces import SpaceIndex

# Indices into `SimulatorData.status`. The components of an invalid state start at `DETAIL`.
ROW_COUNT, CALL, FAULT, DETAIL = range(4)
# The values of `status[CALL]`, other than the pair that is passed to `step`.
RESET_CALL, NO_CALL = -1, -2
# The values of `status[FAULT]`. It is 0 if the user's function raised the exception.
INVALID_STATE, INVALID_REWARD, REJECTED_STATE = range(1, 4)

_SIMULATOR_STREAM = 16
_MAX_TIME_LIMIT = 2**62


class _SpaceLayout(NamedTuple):
    """A space's first element, the size of each component, and each tuple element by index."""

    starts: Element
    sizes: tuple[int, ...]
    elements: Ints


class SimulatorData(NamedTuple):
    """The data of the source. Each learner has its own `transitions` and `status`.

    Attributes:
        params: The user's parameters.
        states: The layout of the observation space.
        actions: The layout of the action space.
        time_limit: The number of steps after which an episode is truncated.
        is_rejected: For each state, whether an episode that continues in it is an error.
        behavior: The setting of the behavior policy.
        transitions: The steps since `status[ROW_COUNT]` was last set to 0. The caller must not
            take more steps than it has rows.
        status: The number of rows in use, and the context of an exception.
    """

    params: Any
    states: _SpaceLayout
    actions: _SpaceLayout
    time_limit: int
    is_rejected: Bools
    behavior: Any
    transitions: TransitionBatch
    status: Ints


def convert_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a user's function as a kernel that may allocate, and raises on division by zero."""
    return convert_to_kernel(function, _nrt=True, error_model="python")


def create_simulator_source(
    simulator: Simulator,
    time_limit: int | None,
    spaces: tuple[SpaceIndex, SpaceIndex],
    behavior: AdaptiveBehavior,
    is_rejected: Bools,
    capacity: int,
) -> Source:
    """Return a source of the episodes of `simulator`, which stores up to `capacity` steps."""
    functions = convert_function(simulator.step), convert_function(simulator.reset)
    states, actions = map(_build_layout, spaces)
    status = np.zeros(DETAIL + len(states.sizes), np.int64)
    status[CALL] = NO_CALL
    data = SimulatorData(
        simulator.params,
        states,
        actions,
        int(time_limit or _MAX_TIME_LIMIT),
        share_array(is_rejected),
        behavior.setting,
        allocate_batch(capacity),
        status,
    )
    return Source(_build_sampler(*functions, behavior.precompute, behavior.choose), data, True)


def _build_layout(space: SpaceIndex) -> _SpaceLayout:
    starts = convert_to_element(space.get_element(0))
    sizes = tuple(space.component_sizes)
    elements = np.zeros((0, 1), np.int64)
    if isinstance(starts, tuple):
        elements = np.indices(sizes).reshape(len(sizes), -1).T + starts
    return _SpaceLayout(starts, sizes, share_array(elements))


@kernel
def _index_state(data: SimulatorData, value: Any, is_terminal: bool) -> int:
    """Validate the state `value` that a user's function returned, and return its index."""
    layout, index, is_outside = data.states, 0, False
    components = convert_to_components(value, layout.starts)
    starts = convert_to_components(layout.starts, layout.starts)
    for axis in range(len(components)):
        digit = components[axis] - starts[axis]
        is_outside |= not 0 <= digit < layout.sizes[axis]
        index = index * layout.sizes[axis] + digit
    if unlikely(is_outside):
        data.status[FAULT] = INVALID_STATE
        for axis in range(len(components)):
            data.status[DETAIL + axis] = components[axis]
        raise ValueError
    if unlikely(data.is_rejected[np.uint64(index)]) and not is_terminal:
        data.status[FAULT], data.status[DETAIL] = REJECTED_STATE, index
        raise ValueError
    return index


@kernel
def _store_step(data: SimulatorData, step: Step) -> None:
    batch, row = data.transitions, np.uint64(data.status[ROW_COUNT])
    batch.states[row], batch.pairs[row] = step.state, step.pair
    batch.rewards[row], batch.next_states[row] = step.reward, step.next_state
    batch.terminated[row], batch.last[row] = step.terminated, step.last
    batch.behavior_probabilities[row] = step.chance
    data.status[ROW_COUNT], data.status[CALL] = np.int64(row) + 1, NO_CALL


@cache
def _build_sampler(
    step_function: Callable[..., Any],
    reset_function: Callable[..., Any],
    precompute_bits: Callable[..., Any],
    choose_action: Callable[..., tuple[int, float]],
) -> Sampler:
    @kernel
    def precompute_draws(data: SimulatorData, bits: Any) -> RandomDraws:
        action_bits = precompute_bits(data.behavior, generate_bits(bits, ACTION_STREAM))
        return RandomDraws(bits, generate_bits(bits, _SIMULATOR_STREAM), action_bits)

    @kernel
    def draw_step(
        data: SimulatorData, estimate: EstimateState, cursor: Cursor, draws: RandomDraws
    ) -> tuple[Step, Cursor, int]:
        state, elapsed, _ = cursor
        if elapsed == 0:
            data.status[CALL] = RESET_CALL
            generator = create_generator(generate_bits(draws.bits, START_STREAM))
            state = _index_state(data, reset_function(generator, data.params), False)
        action, probability = choose_action(data.behavior, estimate, state, draws.action_bits)
        pair = data.status[CALL] = state * get_action_count(estimate) + action
        successor, raw_reward, raw_terminated = step_function(
            read_element(data.states.elements, state, data.states.starts),
            read_element(data.actions.elements, action, data.actions.starts),
            create_generator(draws.column),
            data.params,
        )
        reward, terminated = float(raw_reward), bool(raw_terminated)
        if unlikely(not abs(reward) < math.inf):
            data.status[FAULT] = INVALID_REWARD
            data.transitions.rewards[data.status[ROW_COUNT]] = reward
            raise ValueError
        next_state = _index_state(data, successor, terminated)
        last = terminated | (elapsed + 1 >= data.time_limit)
        noise = generate_bits(draws.bits, NOISE_STREAM)
        step = Step(state, pair, reward, next_state, terminated, last, probability, True, noise)
        _store_step(data, step)
        return step, (next_state, 0 if last else elapsed + 1, 0), 0

    return Sampler(draw_step, precompute_draws)
