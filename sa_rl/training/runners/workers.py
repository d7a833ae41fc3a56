"""Worker processes that step the `n_envs` environments of each learner.

Workers are forked, so they inherit the environment's factory and the compiled kernels. In each
round a worker receives the learner's state, and then acts and learns on that private copy.
"""

import gc
import multiprocessing
import pickle
import random
import signal
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import closing, suppress
from itertools import islice
from multiprocessing.connection import Connection, wait
from multiprocessing.util import Finalize
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from sa_rl._jit.trees import is_stacked, walk_tree
from sa_rl.engine.loop.outer_loop import compile_live_step
from sa_rl.engine.sources.batches import TransitionBatch, allocate_batch, concatenate_batches
from sa_rl.engine.update.random import generate_bits
from sa_rl.training.resolution import ResolvedConfig
from sa_rl.training.run_state import RunState
from sa_rl.training.runners.segments import LearnerIndex, Segment

_CLOSE_TIMEOUT_SECONDS = 5.0


class _Worker(NamedTuple):
    process: Any
    connection: Connection


class WorkerPool:
    """A `SegmentSource` with one process for each of the `n_envs` environments of a learner.

    Args:
        resolved: The agent's configuration.
        run_state: The agent's state.
        create_runner: `create_runner(resolved, run_state, record_batch)` returns a `LiveRunner`.
    """

    def __init__(
        self, resolved: ResolvedConfig, run_state: RunState, create_runner: Callable[..., Any]
    ) -> None:
        self.env_count, environment = resolved.config.n_envs, resolved.environment
        sources = resolved.config.federation.envs or [environment.source]
        if any(isinstance(getattr(each, "source", each), gym.Env) for each in sources):
            raise ValueError(
                f"n_envs={self.env_count} requires that many instances of {environment.name}, but "
                "there is only one, and copies of it could share a random generator. Pass its id, "
                "its class, or a function that makes a new one at each call."
            )
        if "fork" not in multiprocessing.get_all_start_methods():
            raise ValueError(
                f"n_envs={self.env_count} requires fork, which this platform lacks. Pass a "
                "gymnasium.vector.AsyncVectorEnv as env."
            )
        self._resolved, self._state, self._create_runner = resolved, run_state, create_runner
        learners, behaviors = run_state.learners, resolved.list_behaviors()
        settings = learners.stack_templates([behavior.setting for behavior in behaviors])
        self._behavior = behaviors[0]._replace(setting=settings)
        state = learners.state  # A worker has its own progress.
        tree = state.params, state.estimate, state.memory, settings
        leaves = (leaf for _, leaf in walk_tree(tree))
        self._arrays = list({id(leaf): leaf for leaf in leaves if is_stacked(leaf)}.values())
        self._workers: list[_Worker] = []
        self._finalizer: Callable[[], None] = lambda: None
        self._open_episodes: set[tuple[LearnerIndex, int]] = set()

    def collect_segments(self, learner_index: LearnerIndex, length: int) -> list[Segment]:
        """Take `length` steps in each worker, and re-raise the exception of a failed worker."""
        if not self._workers:
            self._start_workers()
        arrays = [array[learner_index] for array in self._arrays]
        request = pickle.dumps((learner_index, length, arrays), pickle.HIGHEST_PROTOCOL)
        for worker in self._workers:
            with suppress(ConnectionError):  # Receiving reports the cause.
                worker.connection.send_bytes(request)
        segments, indexer = [], self._resolved.indexer
        for env_index, worker in enumerate(self._workers):
            batch, masks = _receive_reply(worker, env_index)
            indexer.record_masks(masks, indexer.checks)
            key = learner_index, env_index
            segments.append(Segment(env_index, batch, key not in self._open_episodes))
            (self._open_episodes.discard if batch.last[-1] else self._open_episodes.add)(key)
        return segments

    def close(self) -> None:
        """Stop the workers, which close their environments."""
        self._finalizer()
        self._workers = []
        self._open_episodes.clear()

    def _start_workers(self) -> None:
        learners, resolved = self._state.learners, self._resolved
        learners.replay_batch(allocate_batch(0))  # The workers inherit the compiled code.
        is_fixed = resolved.tasks[0].behavior is not None and resolved.rules[0].explorer is None
        if not is_fixed and self._state.behavior_planner is None:
            compile_live_step(learners.update, self._behavior, learners.state)
        # Unlike weakref.finalize, this runs before multiprocessing terminates daemons at exit.
        self._finalizer = Finalize(self, _stop_workers, [self._workers], exitpriority=1)
        context = multiprocessing.get_context("fork")
        for env_index in range(self.env_count):
            connection, worker_connection = context.Pipe()
            arguments = env_index, worker_connection, connection
            process = context.Process(target=self._run_worker, args=arguments, daemon=True)
            with worker_connection, warnings.catch_warnings():
                # Python warns of any other thread, including the idle ones of a BLAS library.
                warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
                process.start()
            self._workers.append(_Worker(process, connection))

    def _run_worker(self, env_index: int, connection: Connection, parent_end: Connection) -> None:
        gc.freeze()  # The parent's garbage must not be finalized here.
        parent_end.close()
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
        multiprocessing.current_process().daemon = False  # An environment may start processes.
        learners = self._state.learners
        batches: list[TransitionBatch] = []
        learners.limit_episodes(None)
        keys = learners.state.progress.key[..., 0]
        keys[...] = generate_bits(generate_bits(keys, learners.steps) ^ keys, np.array([env_index]))
        # A forked global generator would give every worker the same samples.
        np.random.seed(int(keys[0, 0] >> np.uint64(32)))  # noqa: NPY002
        random.seed(int(keys[0, 0]))
        try:
            with closing(
                self._create_runner(self._resolved, self._state, batches.append)
            ) as runner:
                self._serve_requests(connection, runner, batches)
        except Exception as error:
            with suppress(ConnectionError):
                connection.send(_make_picklable(error, env_index))

    def _serve_requests(
        self, connection: Connection, runner: Any, batches: list[TransitionBatch]
    ) -> None:
        masks = self._resolved.indexer.masks
        mask_count = len(masks)
        while request := _receive_request(connection):
            learner_index, length, arrays = request
            for array, values in zip(self._arrays, arrays, strict=True):
                array[learner_index] = values
            runner.advance_learner(learner_index, length)
            new_masks = dict(islice(masks.items(), mask_count, None))
            connection.send((concatenate_batches(batches), new_masks))
            mask_count = len(masks)
            batches.clear()


def _receive_request(connection: Connection) -> Any:
    """Return the next request, or None if the worker must exit."""
    with suppress(EOFError, ConnectionError):
        return connection.recv()
    return None


def _receive_reply(worker: _Worker, env_index: int) -> Any:
    wait([worker.connection, worker.process.sentinel])
    reply = None
    with suppress(EOFError, OSError):
        reply = worker.connection.recv() if worker.connection.poll() else None
    if reply is None:
        worker.process.join(_CLOSE_TIMEOUT_SECONDS)
        raise RuntimeError(
            f"The worker process of environment {env_index} died with exit code "
            f"{worker.process.exitcode}; a negative code is a signal. Use n_envs=1 to debug the "
            "environment in this process."
        )
    if isinstance(reply, Exception):
        raise reply
    return reply


def _make_picklable(error: Exception, env_index: int) -> Exception:
    """Return a copy of `error` that can be sent to the parent, with its traceback as a note."""
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    text = "".join(traceback.format_exception(error))
    copy.add_note(f"Raised in the worker process of environment {env_index}:\n{text}")
    return copy


def _stop_workers(workers: list[_Worker]) -> None:
    for worker in workers:
        with suppress(OSError), worker.connection:
            worker.connection.send(None)
    deadline = time.monotonic() + _CLOSE_TIMEOUT_SECONDS
    for worker in workers:
        worker.process.join(max(deadline - time.monotonic(), 0))
        worker.process.kill()  # It has no effect on a process that has exited.
        worker.process.join()
