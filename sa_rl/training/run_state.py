"""The mutable training state of an agent: learners, transition counts and adjustments."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import TYPE_CHECKING

import numpy as np

from sa_rl._jit.trees import walk_tree
from sa_rl._util.types import Floats, Ints
from sa_rl.engine.loop.inner_loop import Learner
from sa_rl.engine.loop.learners import DivergenceError, Learners
from sa_rl.engine.loop.progress import create_progress
from sa_rl.mdp.limits import TooLarge
from sa_rl.mdp.policies import Optimistic
from sa_rl.mdp.sampling_mode import SamplingMode
from sa_rl.sa.stepsizes import Stepsize
from sa_rl.training.adjustments import Adjustment, RuleAdjustment
from sa_rl.training.dataset.state import DatasetState
from sa_rl.training.empirical_values import EmpiricalValues
from sa_rl.training.exploration.planner import BehaviorPlanner
from sa_rl.training.projection import ProjectionAdjustment, may_need_projection
from sa_rl.training.resolution import ResolvedConfig
from sa_rl.training.run_counts import RunCounts
from sa_rl.training.stepsize.default import StepsizeAdjustment, get_adapted_stepsize
from sa_rl.training.validity import RunValidity

if TYPE_CHECKING:
    from sa_rl.training.undiscounted import Deflation

_MAX_MEMORY_BYTES = 8 * 10**9


class SampleOrigin(StrEnum):
    """The origin of the latest samples. Users read its value as `agent.source`."""

    MODEL = "model"
    LIVE = "live"
    DATASET = "log"


class RunState:
    """The mutable state of all runs of an agent.

    Attributes:
        learners: The estimates, memories, counters and random streams that the kernels update.
        dataset: What `learn_from` retains of its datasets.
        counts: The transition counts, for certificates and adjustments.
        adjustments: The changes that Python applies to each run between compiled steps.
        deflation: The handling of zero-gain loops, for optimal action values at gamma = 1.
        projector: The periodic projection's adjustment, if the settings allow one.
        behavior_planner: The action weights of `behavior=Optimistic()`, and their adjustment.
        empirical_values: The values of a model-based agent.
        validity: Whether the a-priori bounds still apply.
        origin: The origin of the latest samples.
    """

    def __init__(self, resolved: ResolvedConfig) -> None:
        self._resolved = resolved
        self.learners = _create_learners(resolved)
        self.dataset = DatasetState(resolved)
        self.counts = RunCounts(resolved, self.dataset)
        self.validity = RunValidity()
        self.origin = self._online_origin
        self.adjustments: list[Adjustment] = []
        if (adjust := resolved.rules[0].adjust) is not None:
            self.adjustments.append(RuleAdjustment(adjust, self.learners))
        if resolved.has_adaptive_stepsize:
            problem = resolved.algorithm, resolved.tasks, resolved.initial
            adjustment = StepsizeAdjustment(*problem, self.learners, self.counts.get_counts)
            self.adjustments.append(adjustment)
        self.projector: ProjectionAdjustment | None = None
        if may_need_projection(resolved):
            self.projector = ProjectionAdjustment(resolved, self.learners, self.validity)
            self.adjustments.append(self.projector)
        exploration, components = resolved.tasks[0].exploration, (self.learners, self.counts)
        self.behavior_planner: BehaviorPlanner | None = None
        if isinstance(exploration, Optimistic):
            self.behavior_planner = BehaviorPlanner(resolved, exploration, *components)
            self.adjustments.append(self.behavior_planner)
        self.empirical_values: EmpiricalValues | None = None
        if resolved.algorithm.is_model_based:
            self.empirical_values = EmpiricalValues(resolved, *components)
            if exploration is not None and self.behavior_planner is None:
                self.adjustments.append(self.empirical_values)
        self.deflation: Deflation | None = None
        if resolved.has_optimal_total_values:
            from sa_rl.training import undiscounted  # It imports SciPy.

            self.deflation = undiscounted.Deflation(resolved, self.learners, self.counts)
            if resolved.config.deflates:
                self.adjustments.append(self.deflation)

    @property
    def _online_origin(self) -> SampleOrigin:
        return SampleOrigin.LIVE if self._resolved.environment.is_live else SampleOrigin.MODEL

    @property
    def step_count(self) -> int:
        """The maximum number of steps that any run has taken."""
        return int(self.learners.steps.max())

    @property
    def episode_counts(self) -> Ints:
        """The number of episodes that each run has finished."""
        return self.learners.episodes.sum(axis=1) * self._has_episodes

    @property
    def episode_return_sums(self) -> Floats:
        """The undiscounted reward of each run's finished episodes."""
        return self.learners.return_sums.sum(axis=1) * self._has_episodes

    @property
    def _has_episodes(self) -> bool:
        return self._resolved.config.sampling == SamplingMode.TRAJECTORY

    @property
    def stepsize(self) -> Stepsize:
        """The stepsize; the first run's current one if it is adaptive."""
        is_adaptive = self._resolved.has_adaptive_stepsize
        return get_adapted_stepsize(self.learners) if is_adaptive else self._resolved.stepsize

    def get_active_adjustments(self) -> list[Adjustment]:
        """Return the adjustments for the current origin. A dataset needs no behavior policy."""
        unused = self.behavior_planner if self.origin == SampleOrigin.DATASET else None
        return [adjustment for adjustment in self.adjustments if adjustment is not unused]

    def start_online_learning(self, episode_count: int | None, step_count: int | None) -> None:
        """Prepare for at most `episode_count` episodes and `step_count` steps of `learn`."""
        self.origin = self._online_origin
        self.learners.limit_episodes(None if episode_count is None else int(episode_count))
        if step_count != 0:  # Online exploration reaches every legal action.
            self.dataset.action_mask = None

    @contextmanager
    def read_dataset(self) -> Iterator[None]:
        """Switch to the samples of a dataset, abandoning the current episode on entry and exit."""
        self.origin = SampleOrigin.DATASET
        self.validity.record_dataset()
        self.learners.limit_episodes(None)
        self.learners.reset_episodes()
        try:
            yield
        finally:
            self.learners.reset_episodes()

    def is_episode_limit_reached(self) -> bool:
        """Return whether every learner has finished its episodes."""
        return not self.learners.remaining_episodes.any()

    def check_divergence(self) -> None:
        """Raise `DivergenceError` if a run has diverged."""
        if divergence := self.learners.find_first_divergence():
            config, remedy = self._resolved.config, f"Use a smaller stepsize than {self.stepsize}"
            if config.features is not None or config.algorithm.uses_importance_ratio:
                remedy += ", and see in agent.report() whether the mean dynamics are stable"
            raise DivergenceError(*divergence, f"{remedy}.")


def _create_learners(resolved: ResolvedConfig) -> Learners:
    config, rules = resolved.config, resolved.rules
    _validate_memory_size(resolved)
    progress, sync_every = create_progress(resolved.presample_buffer), config.federation.sync_every
    templates = [Learner(rule.params, resolved.estimate, rule.memory, progress) for rule in rules]
    period = None if sync_every is None else sync_every * resolved.steps_per_update
    return Learners(rules[0].update, templates, config.n_runs, config.seed, period)


def _validate_memory_size(resolved: ResolvedConfig) -> None:
    leaves = (leaf for _, leaf in walk_tree(resolved.rules[0].memory))
    arrays = {id(leaf): leaf for leaf in leaves if isinstance(leaf, np.ndarray)}.values()
    learner_count = resolved.config.n_runs * len(resolved.rules)
    size = learner_count * sum(array.nbytes for array in arrays if array.flags.writeable)
    if size > _MAX_MEMORY_BYTES:
        raise TooLarge(
            f"{learner_count:,} learners of {resolved.config.name} need {size / 1e9:,.1f} GB "
            f"besides their weights, and the limit is {_MAX_MEMORY_BYTES / 1e9:g} GB. "
            "Reduce n_runs."
        )
