"""Run federated agents on workers. Each round sends an agent its state and receives the result.

On a model, that state includes the position in the random stream, so any worker can run any
round, and losing a worker changes nothing. A live environment stays on its worker, together with
the window of steps that the agent has not yet learned from.
"""

import os
import socket
import threading
import time
import uuid
import warnings
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from sa_rl._jit.trees import walk_tree
from sa_rl._util.source_hash import BUILD_ID, check_worker_build
from sa_rl.bounds.transition_counts import TransitionCounts
from sa_rl.engine.update.windows import Window
from sa_rl.envs.adapters.environment import Environment
from sa_rl.training.config import AgentConfig
from sa_rl.training.resolution import ResolvedConfig, resolve_config
from sa_rl.training.run_state import RunState
from sa_rl.training.runners.base import Runner
from sa_rl.training.runners.environment import create_environment_runner

_MAX_CACHED_FEDERATIONS = 4
_CLOSE_TIMEOUT_SECONDS = 5.0
_CLOSE_TASK_SECONDS = 0.02
_worker_agents: OrderedDict[str, dict[int, _WorkerAgent]] = OrderedDict()
_lock = threading.Lock()


class _RoundResult(NamedTuple):
    state: dict[str, np.ndarray]
    masks: dict[int, bytes]
    has_resumed: bool
    """Whether the worker's agent was already at the first step of the round."""
    process_id: tuple[str, int]
    counts: list[dict[str, np.ndarray]]
    """The transition counts of this round for each run, if an adjustment reads them."""


class _WorkerAgent:
    """One agent of every run, on its worker."""

    def __init__(self, config: AgentConfig, environment: Environment, index: int) -> None:
        self._resolved = resolve_config(config, environment).select_agent(index)
        self._state = RunState(self._resolved)
        self._runner: Runner | None = None

    def run_round(self, state: dict[str, np.ndarray], step_count: int) -> _RoundResult:
        resolved, learners = self._resolved, self._state.learners
        arrays, previous_steps = learners.get_state_arrays(), learners.steps.copy()
        for name, array in state.items():
            arrays[name][:, 0] = array
        has_resumed = np.array_equal(previous_steps, learners.steps)
        if self._runner is None or (resolved.environment.is_live and not has_resumed):
            self.close()
            self._runner = create_environment_runner(resolved, self._state)
        self._runner.advance(step_count, 1)
        state = {name: arrays[name][:, 0].copy() for name in state}
        observed = self._state.counts.observed if resolved.needs_counts_of_every_run else []
        counts = [each.to_arrays() for each in observed]
        observed[:] = [TransitionCounts(each.n_states, each.n_actions) for each in observed]
        return _RoundResult(state, resolved.indexer.masks, has_resumed, _get_process_id(), counts)

    def close(self) -> None:
        runner, self._runner = self._runner, None
        if runner is not None:
            runner.close()


def _get_process_id() -> tuple[str, int]:
    return socket.gethostname(), os.getpid()


def _close_worker_agents(federation_id: str, delay_seconds: float = 0.0) -> tuple[str, int]:
    """Close the federation's agents in this worker process, and return the process id."""
    with _lock:
        agents = _worker_agents.pop(federation_id, {})
    for agent in agents.values():
        agent.close()
    time.sleep(delay_seconds)
    return _get_process_id()


def _run_worker_round(
    federation_id: str,
    index: int,
    state: dict[str, np.ndarray],
    step_count: int,
    definition: tuple[AgentConfig, Environment] | None,
    client_build_id: str,
) -> _RoundResult | None:
    """Run one round of agent `index`, or return None if this worker needs the `definition`."""
    check_worker_build(client_build_id)
    with _lock:
        agents = _worker_agents.setdefault(federation_id, {})
        _worker_agents.move_to_end(federation_id)
        if len(_worker_agents) > _MAX_CACHED_FEDERATIONS:
            _worker_agents.popitem(last=False)
    if index not in agents:
        if definition is None:
            return None
        agents[index] = _WorkerAgent(*definition, index)
    return agents[index].run_round(state, step_count)


class RemoteRunner(Runner):
    """Advances each agent through an executor, and averages their estimates in this process."""

    def __init__(self, resolved: ResolvedConfig, run_state: RunState, executor: Any) -> None:
        self._resolved, self._state, self._federation_id = resolved, run_state, uuid.uuid4().hex
        learners, self._is_live = run_state.learners, resolved.environment.is_live
        self._executors = _assign_executors(executor, learners.n_agents)
        self._client = _get_dask_client(executor)
        self._open_process_ids: set[tuple[str, int]] = set()
        windows = (node for _, node in walk_tree(learners.state.memory) if isinstance(node, Window))
        worker_only_ids = {id(leaf) for window in windows for leaf in window if self._is_live}
        self._transferred_arrays = {
            key: array
            for key, array in learners.get_state_arrays().items()
            if id(array) not in worker_only_ids
        }

    def advance(self, step_count: int, threads: int | None = None) -> None:
        for round_step_count in self._state.learners.split_into_rounds(step_count):
            # The state changes only after all agents have replied, so a failure cannot corrupt it.
            for index, result in self._run_round(round_step_count).items():
                for key, array in result.state.items():
                    self._transferred_arrays[key][:, index] = array
                for run, counts in enumerate(result.counts):
                    self._state.counts.observed[run].add_arrays(counts)
                self._resolved.indexer.record_masks(result.masks)
                if self._is_live and not result.has_resumed:
                    warnings.warn(
                        "A federated agent moved to another worker, where it starts a new episode. "
                        "To prevent this, pass a Dask client or one executor for each agent.",
                        stacklevel=1,
                    )

    def close(self) -> None:
        """Close the instances on the workers. Workers that have exited closed theirs on exit."""
        process_ids, self._open_process_ids = self._open_process_ids, set()
        if not process_ids or not self._is_live:
            return
        if self._client is not None:
            if self._client.status == "running":
                self._client.run(_close_worker_agents, self._federation_id)
            return
        # A pool cannot address one worker. Each task occupies its worker for a short time, so that
        # the other tasks reach the other workers, and is repeated until all of them have replied.
        deadline = time.monotonic() + _CLOSE_TIMEOUT_SECONDS
        arguments = self._federation_id, _CLOSE_TASK_SECONDS
        while process_ids and time.monotonic() < deadline:
            futures = []
            for executor in self._executors:
                with suppress(RuntimeError):  # The executor is shut down or broken.
                    futures.append(executor.submit(_close_worker_agents, *arguments))
            if not futures:
                return
            process_ids -= {future.result() for future in futures}

    def _run_round(self, step_count: int) -> dict[int, _RoundResult]:
        results: dict[int, _RoundResult] = {}
        # The definition is large, so it is sent only to the workers that lack it.
        for definition in None, (self._resolved.config, self._resolved.environment):
            futures = {
                index: executor.submit(
                    _run_worker_round,
                    self._federation_id,
                    index,
                    {key: each[:, index].copy() for key, each in self._transferred_arrays.items()},
                    step_count,
                    definition,
                    BUILD_ID,
                )
                for index, executor in enumerate(self._executors)
                if index not in results
            }
            for future in futures.values():  # Recorded first, so that close works after a failure.
                if future.exception() is None and (result := future.result()) is not None:
                    self._open_process_ids.add(result.process_id)
            replies = {index: future.result() for index, future in futures.items()}
            results |= {index: reply for index, reply in replies.items() if reply is not None}
        return results


def _get_dask_client(executor: Any) -> Any:
    """Return the Dask client that `executor` is or belongs to, or None."""
    client = getattr(executor, "_client", executor)  # Dask's executor has no public accessor.
    return client if hasattr(client, "get_executor") else None


def _assign_executors(executor: Any, agent_count: int) -> Sequence[Executor]:
    """Return an executor for each agent. With Dask, each one always prefers the same worker."""
    if (client := _get_dask_client(executor)) is not None:
        workers = sorted(client.nthreads()) or [None]
        assignments = (workers[index % len(workers)] for index in range(agent_count))
        return [
            client.get_executor(pure=False, workers=worker, allow_other_workers=worker is not None)
            for worker in assignments
        ]
    executors = executor if isinstance(executor, Sequence) else [executor] * agent_count
    for each in executors:
        if not isinstance(each, Executor):
            raise TypeError(
                f"executor must be a concurrent.futures.Executor or a Dask client, got {each!r}."
            )
    return executors
