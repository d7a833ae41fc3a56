"""The runner that compiles the functions of a `SimulatorEnv` into the training loop."""

from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from typing import Any

import numba
import numpy as np

from sa_rl._jit.integer_tuples import Element, is_element_type
from sa_rl._jit.trees import get_learner_view
from sa_rl._jit.user_functions import (
    COMPILATION_ERRORS,
    find_global_generator_user,
    infer_result_type,
)
from sa_rl.engine.loop.simulation import Simulation
from sa_rl.engine.loop.threads import count_available_threads
from sa_rl.engine.sources import simulator as source
from sa_rl.engine.sources.batches import TransitionBatch
from sa_rl.engine.sources.observations import FiniteIndexer, create_empty_mask_error
from sa_rl.envs.simulator import (
    Simulator,
    convert_to_element,
    create_reward_error,
    create_state_error,
    format_step_call,
)
from sa_rl.sa.operator import NotApplicable
from sa_rl.training.resolution import ResolvedConfig
from sa_rl.training.run_state import RunState
from sa_rl.training.runners.base import Runner

# The steps between two updates of the counts: in all learners, and in each.
_TOTAL_CAPACITY, _MIN_CAPACITY, _MAX_CAPACITY = 2**20, 256, 2**16
_MIN_STEPS_FOR_THREADS = 2**14


def get_python_reason(resolved: ResolvedConfig) -> str:
    """Return why the agent must step its `SimulatorEnv` in Python, or an empty string."""
    if (simulator := resolved.environment.simulator) is None:
        return ""
    if resolved.config.federation.envs is not None:
        return "each federated agent has its own instance"
    if not isinstance(resolved.indexer, FiniteIndexer):
        return "its features are computed in Python"
    return simulator.python_reason


def get_compiled_simulator(resolved: ResolvedConfig) -> Simulator | None:
    """Return the simulator that the agent's loop calls, or None if it calls none."""
    environment = resolved.environment
    is_compiled = environment.model is None and not get_python_reason(resolved)
    return environment.simulator if is_compiled else None


class SimulatorRunner(Runner):
    """Calls the user's functions in compiled code, and counts the transitions between calls."""

    min_chunk_size = _MIN_CAPACITY  # Counting has a fixed cost for each run.

    def __init__(self, resolved: ResolvedConfig, run_state: RunState, simulator: Simulator) -> None:
        self._environment, self._state, self._simulator = resolved.environment, run_state, simulator
        for function in simulator.step, simulator.reset:
            if name := find_global_generator_user(function):
                raise ValueError(
                    f"{name} calls a function of np.random or random, which the agent's seed does "
                    "not control. Call the method of its rng argument, such as rng.random()."
                )
        learners, self._state_errors = run_state.learners, _validate_all_states(resolved)
        is_rejected = np.zeros(resolved.indexer.n_states, bool)
        is_rejected[list(self._state_errors)] = True
        capacity = _TOTAL_CAPACITY // (learners.n_runs * learners.n_agents)
        self._capacity = min(max(capacity, _MIN_CAPACITY), _MAX_CAPACITY)
        self._spaces = self._environment.require_observations(), self._environment.actions
        first, *others = resolved.list_behaviors()
        template = source.create_simulator_source(
            simulator,
            self._environment.time_limit or resolved.restart_limit,
            self._spaces,
            first,
            is_rejected,
            self._capacity,
        )
        data = [template.data._replace(behavior=each.setting) for each in (first, *others)]
        sources = [template._replace(data=each) for each in data]
        self._simulation = Simulation(learners, sources, has_short_calls=True)
        self._data = learners.stack_templates(data)  # The same arrays as the simulation's.
        self._counted_runs = list(filter(run_state.counts.is_counting, range(learners.n_runs)))
        self._is_at_start = np.zeros(learners.steps.shape, bool)
        self._has_shared_counts = resolved.config.has_unbounded_sum  # The episode endings.
        self._failure: Exception | None = None

    def advance(self, step_count: int, threads: int | None = None) -> None:
        if self._failure is not None:
            raise RuntimeError(
                "An exception interrupted the compiled loop, so this agent cannot continue. "
                f"Correct its cause, and create a new agent. It was: {self._failure}"
            )
        for start in range(0, step_count, self._capacity):
            chunk_size = min(self._capacity, step_count - start)
            self._data.status[..., source.ROW_COUNT] = 0
            self._is_at_start[...] = self._state.learners.cursors[..., 1] == 0
            try:
                self._simulation.advance(chunk_size, threads)
            except COMPILATION_ERRORS as error:
                raise _explain_compilation_error(self._simulator, self._spaces, error) from None
            except Exception as error:
                self._failure = self._explain_exception(error)
                raise self._failure from None
            self._count_transitions(chunk_size, threads or count_available_threads())

    def _count_transitions(self, chunk_size: int, threads: int) -> None:
        runs = self._counted_runs
        is_small = chunk_size * len(runs) < _MIN_STEPS_FOR_THREADS
        if is_small or min(threads, len(runs)) < 2 or self._has_shared_counts:
            for run in runs:
                self._count_run(run)
            return
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(self._count_run, runs))

    def _count_run(self, run: int) -> None:
        row_count = self._data.status[run, :, source.ROW_COUNT].min()
        columns = [column[run, :, :row_count] for column in self._data.transitions]
        # The order is by step, then agent, so that sums do not depend on the size of a chunk.
        self._state.counts.add_block(run, TransitionBatch(*(each.T.ravel() for each in columns)))
        for agent, is_at_start in enumerate(self._is_at_start[run]):
            batch = TransitionBatch(*(each[agent] for each in columns))
            self._state.counts.add_starts(run, batch.get_start_states(is_at_start))

    def _explain_exception(self, error: Exception) -> Exception:
        """Return the error for the first learner that stopped inside a user function."""
        failed_learners = np.argwhere(self._data.status[..., source.CALL] != source.NO_CALL)
        if not len(failed_learners):
            return error
        data: Any = get_learner_view(self._data, *failed_learners[0])
        row, pair, fault, *details = data.status.tolist()
        (states, actions), call = self._spaces, "reset"
        if pair != source.RESET_CALL:
            state, action = divmod(pair, actions.size)
            elements = states.get_element(state), actions.get_element(action)
            call = format_step_call(*map(convert_to_element, elements))
        if fault == source.INVALID_STATE:
            value = tuple(details) if isinstance(data.states.starts, tuple) else details[0]
            return create_state_error(call, value, states.space)
        if fault == source.INVALID_REWARD:
            return create_reward_error(call, float(data.transitions.rewards[row]))
        if fault == source.REJECTED_STATE:
            return self._state_errors[details[0]]
        message = f"{call} raised {type(error).__name__}: {error}"
        is_builtin = type(error).__module__ == "builtins"
        explanation = type(error)(message) if is_builtin else error
        explanation.add_note("For a traceback, call env.reset and env.step, which run in Python.")
        return explanation


def _validate_all_states(resolved: ResolvedConfig) -> dict[int, Exception]:
    """Record every action mask, and return the error that entering each invalid state must raise.

    An invalid state may be terminal or unreachable, so its error is deferred.
    """
    indexer, states = resolved.indexer, resolved.environment.require_observations()
    errors: dict[int, Exception] = dict(indexer.omitted_states.create_errors())
    if indexer.read_mask is None:
        dead_ends = np.flatnonzero(~indexer.legal.any(axis=1)).tolist()
        return errors | {state: create_empty_mask_error(state) for state in dead_ends}
    for state in range(states.size):
        try:
            mask = indexer.read_mask(None, states.get_element(state), {})
            indexer.record_masks({state: mask.tobytes()}, indexer.checks)
        except (ValueError, LookupError, ArithmeticError, NotApplicable) as error:
            errors[state] = error.with_traceback(None)
    return errors


def _explain_compilation_error(simulator: Simulator, spaces: Any, error: Exception) -> Exception:
    """Compile each function by itself, to name the one at fault and show only its error."""
    state, action = (convert_to_element(space.get_element(0)) for space in spaces)
    arguments = np.random.default_rng(0), simulator.params
    calls = {
        "reset(rng, params)": (simulator.reset, arguments),
        "step(state, action, rng, params)": (simulator.step, (state, action, *arguments)),
    }
    for name, (function, values) in calls.items():
        try:
            result_type = infer_result_type(source.convert_function(function), values)
        except (*COMPILATION_ERRORS, TypeError) as cause:
            return TypeError(
                f"{name} does not compile. It may use numbers, tuples, NumPy arrays, math, rng and "
                f"other such functions. Numba reports:\n{_extract_cause(cause)}"
            )
        form = f"a tuple of {len(state)} ints" if isinstance(state, tuple) else "an int"
        is_step = name.startswith("step")
        if not _is_valid_result_type(result_type, state, is_step):
            expected = "(next_state, reward, terminated)" if is_step else "a state"
            return TypeError(
                f"{name} must return {expected}, got the type {result_type}. A state of "
                f"{spaces[0].space} is {form}; int() converts a float."
            )
    return error


def _is_valid_result_type(result_type: Any, state: Element, is_step: bool) -> bool:
    if not is_step:
        return is_element_type(result_type, numba.typeof(state))
    scalar_types = numba.types.Integer, numba.types.Float, numba.types.Boolean
    return (
        isinstance(result_type, numba.types.BaseTuple)
        and len(result_type) == 3
        and is_element_type(result_type[0], numba.typeof(state))
        and all(isinstance(each, scalar_types) for each in list(result_type)[1:])
    )


def _extract_cause(error: Exception) -> str:
    """Return the innermost of Numba's nested messages, with the line of source that it quotes."""
    text = str(error).rpartition("Failed in nopython mode pipeline")[2]
    lines = [line.rstrip() for line in text.splitlines() if line.strip()]
    lines = [line for line in lines if not line.lstrip().startswith(("During:", "(step:"))]
    lines = list(takewhile(lambda line: not line.lstrip().startswith("raised from"), lines))
    end = next((index for index, line in enumerate(lines) if line.strip() == "^"), 20)
    return "\n".join(lines[: end + 1])
