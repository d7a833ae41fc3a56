"""The runners that sample an agent's environment: from its model, or by stepping it."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from typing import Any

from gymnasium.spaces import Discrete
from gymnasium.wrappers import TransformAction

from sa_rl.engine.loop.planned_rollouts import PlannedRolloutCollector
from sa_rl.engine.loop.rollouts import (
    AdaptiveRolloutCollector,
    FixedRolloutCollector,
    RolloutCollector,
    RolloutRunner,
)
from sa_rl.engine.loop.simulation import Simulation
from sa_rl.engine.sources.batches import TransitionBatch
from sa_rl.engine.sources.generative import create_iid_source, create_sweep_source
from sa_rl.engine.sources.sampler import Source
from sa_rl.engine.sources.trajectories import create_trajectory_source
from sa_rl.envs.adapters.restart_wrapper import RestartWrapper
from sa_rl.envs.adapters.vector import VectorEnvView
from sa_rl.mdp.model import FiniteMDP
from sa_rl.mdp.sampling_mode import SamplingMode
from sa_rl.training.algorithm import Rule, Task
from sa_rl.training.resolution import ResolvedConfig
from sa_rl.training.run_state import RunState
from sa_rl.training.runners.base import Runner
from sa_rl.training.runners.fingerprint import compute_fingerprint
from sa_rl.training.runners.segments import SegmentRunner
from sa_rl.training.runners.simulator import SimulatorRunner, get_compiled_simulator
from sa_rl.training.runners.vector import VectorSource
from sa_rl.training.runners.workers import WorkerPool


def create_environment_runner(resolved: ResolvedConfig, run_state: RunState) -> Runner:
    """Create the runner of `learn`, which samples the model if the environment permits that."""
    environment = resolved.environment
    if simulator := get_compiled_simulator(resolved):
        return SimulatorRunner(resolved, run_state, simulator)
    if not environment.is_live and environment.model is not None:
        return ModelRunner(resolved, run_state, environment.model)
    if isinstance(view := environment.source, VectorEnvView):
        return SegmentRunner(resolved, run_state, VectorSource(resolved, run_state, view))
    if resolved.config.n_envs > 1:
        return SegmentRunner(resolved, run_state, WorkerPool(resolved, run_state, LiveRunner))
    return LiveRunner(resolved, run_state)


class ModelRunner(Runner):
    """Samples the model in compiled code."""

    def __init__(self, resolved: ResolvedConfig, run_state: RunState, model: FiniteMDP) -> None:
        rules = dict(zip(resolved.tasks, resolved.rules, strict=True))
        sources = {task: build_model_source(resolved, model, task, rules[task]) for task in rules}
        self.simulation = Simulation(
            run_state.learners,
            [sources[task] for task in resolved.tasks],
            run_state.counts.outcome_counts,
            resolved.algorithm.uses_importance_ratio,
        )

    def advance(self, step_count: int, threads: int | None = None) -> None:
        self.simulation.advance(step_count, threads)


def build_model_source(
    resolved: ResolvedConfig, model: FiniteMDP, task: Task, rule: Rule
) -> Source:
    """Build the compiled sampler of `model` for one agent's `task` and `rule`."""
    model = task.model or model  # The task's model may add a restart limit.
    if rule.explorer is not None or task.behavior is None:
        return create_trajectory_source(
            model, rule.explorer or task.explorer, resolved.presample_buffer
        )
    if task.sampling == SamplingMode.TRAJECTORY:
        return create_trajectory_source(model, task.behavior, resolved.presample_buffer)
    window = resolved.algorithm.window
    if task.sampling == SamplingMode.IID:
        return create_iid_source(model, task.behavior, task.chain.pair_frequencies, window)
    return create_sweep_source(model, task.behavior, resolved.get_swept_entries(task), window)


class LiveRunner(Runner):
    """Steps instances of the environment.

    It closes them on `close`, garbage collection or interpreter exit. If other code has used an
    instance since the last step, as in an evaluation, it starts new episodes: continuing would
    record a transition from the agent's last state to the final state of that evaluation.
    A worker process passes `record_batch`, which receives the steps in place of the counts.
    """

    def __init__(
        self,
        resolved: ResolvedConfig,
        run_state: RunState,
        record_batch: Callable[[TransitionBatch], None] | None = None,
    ) -> None:
        self._resolved, self._state, self._record_batch = resolved, run_state, record_batch
        config, environment = resolved.config, resolved.environment
        with ExitStack() as cleanup:
            instances = _create_instances(resolved, cleanup)
            if resolved.restart_limit is not None:
                instances = [RestartWrapper(env, resolved.restart_limit) for env in instances]
            if not isinstance(environment.action_space, Discrete):
                # Each action is built once, and a step such as `action -= 1` would modify it.
                instances = [TransformAction(env, deepcopy, None) for env in instances]
            self._instances = instances
            self._rollouts = self._start_rollouts()
            self._finalizer = weakref.finalize(self, cleanup.pop_all().close)
        # With several runs or a registered id, the instances were created for this agent alone.
        is_private = config.n_runs > 1 or (environment.env_id and config.federation.envs is None)
        self._shared_instances = [] if is_private else instances
        self._fingerprints: list[Any] | None = None

    def advance(self, step_count: int, threads: int | None = None) -> None:
        if self._fingerprints is not None and self._fingerprints != self._compute_fingerprints():
            self._rollouts = self._start_rollouts()
            self._state.validity.record_restart()
        try:
            self._rollouts.advance(step_count, threads)
        finally:
            self._fingerprints = self._compute_fingerprints()

    def advance_learner(self, learner_index: tuple[int, int], step_count: int) -> None:
        """Take `step_count` steps with the learner at (run, agent) alone."""
        run, agent = learner_index
        self._rollouts.collectors[run * self._state.learners.n_agents + agent].advance(step_count)

    def close(self) -> None:
        self._finalizer()

    def _compute_fingerprints(self) -> list[Any]:
        return list(map(compute_fingerprint, self._shared_instances))

    def _start_rollouts(self) -> RolloutRunner:
        tasks, rules = self._resolved.tasks, self._resolved.rules
        learners, counts = self._state.learners, self._state.counts
        explorers = self._resolved.list_behaviors()
        settings = learners.stack_templates([each.setting for each in explorers])
        explorer = explorers[0]._replace(setting=settings)
        collectors: list[RolloutCollector] = []
        for (run, agent), env in zip(learners.iterate_indices(), self._instances, strict=True):
            count_block = counts.create_recorder(run) if counts.is_counting(run) else None
            count_block = self._record_batch or count_block
            arguments = learners, (run, agent), env, self._resolved.indexer, count_block
            behavior = tasks[agent].behavior
            if (planner := self._state.behavior_planner) is not None:
                collectors.append(PlannedRolloutCollector(planner.tables[run, agent], *arguments))
            elif behavior is None or rules[agent].explorer is not None:
                collectors.append(AdaptiveRolloutCollector(explorer, *arguments))
            else:
                collectors.append(FixedRolloutCollector(behavior, *arguments))
        return RolloutRunner(learners, collectors)


def _create_instances(resolved: ResolvedConfig, cleanup: ExitStack) -> list[Any]:
    """Return an environment for each (run, agent), and register their closing with `cleanup`."""
    environment, federation = resolved.environment, resolved.config.federation
    run_count = resolved.config.n_runs
    if federation.envs is None:
        instances = environment.create_instances(run_count * federation.n_agents)
        cleanup.callback(environment.close_instances, instances)
        return instances
    by_agent = []
    for spec in federation.envs:
        agent_environment = environment.replace_source(spec)
        by_agent.append(agent_environment.create_instances(run_count))
        cleanup.callback(agent_environment.close_instances, by_agent[-1])
    instances = [env for run in zip(*by_agent, strict=True) for env in run]
    if len({id(env.unwrapped) for env in instances}) < len(instances):
        raise ValueError(
            "Two agents would share one environment. Pass distinct instances in envs. "
            f"Expected {len(instances)} distinct instances, one for each run and agent."
        )
    return instances
