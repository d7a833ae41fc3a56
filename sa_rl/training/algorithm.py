"""The definition of an algorithm: its settings, its sampled update and its mean operator.

An `Algorithm` is immutable. Everything that learning changes belongs to the `RunState`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from sa_rl._util.types import Bools, Floats
from sa_rl.engine.sources.batches import TransitionBatch
from sa_rl.engine.update import exploration
from sa_rl.engine.update.estimate import EstimateState, compute_reported_weights
from sa_rl.engine.update.exploration import AdaptiveBehavior
from sa_rl.engine.update.planned_behavior import create_planned_behavior
from sa_rl.engine.update.scheduled_behavior import create_behavior
from sa_rl.mdp.chain import SamplingChain
from sa_rl.mdp.model import FiniteMDP
from sa_rl.mdp.policies import EpsilonGreedy, Optimistic, Softmax, build_uniform_policy
from sa_rl.mdp.sampling_mode import SamplingMode
from sa_rl.sa.operator import NotApplicable, Operator
from sa_rl.sa.stepsizes import PerVisit, Stepsize

MAX_WINDOW_LENGTH = 10**4


@dataclass(frozen=True, eq=False)
class Task:
    """The problem to which an algorithm is applied.

    Its tables are read-only. Without a model, their rows are filled in as states are observed, so
    pass the tables to the update unchanged and derive nothing from them in advance.

    Attributes:
        n_states: The number of rows of each table.
        n_actions: The number of actions.
        gamma: The discount; 1 under the average-reward criterion.
        legal: The (S, A) mask of legal actions.
        masks_unknown: Whether `legal` is filled in from the masks of a live environment.
        policy: The (S, A) policy to evaluate, or None in control.
        behavior: The (S, A) behavior policy, or None if `exploration` selects the actions.
        exploration: The behavior policy that depends on the samples so far, if there is one.
        features: A dense or sparse matrix with a row for each entry, if the space is finite.
        linear: Whether the agent has features.
        sampling: The sampling mode.
        model: The model of the environment, if there is one.
        reward_range: The minimum and maximum reward, if they are known.
        horizon: The number of periods of a finite-horizon problem, or None.
        effective_horizon: The horizon for the default stepsize, from the model or the samples.
        value_range: The declared minimum and maximum discounted return from any state, or None.
        sync_every: The number of updates between two averages of a federation, or None.
    """

    n_states: int
    n_actions: int
    gamma: float
    legal: Bools
    masks_unknown: bool
    policy: Floats | None
    behavior: Floats | None
    exploration: EpsilonGreedy | Softmax | Optimistic | None
    features: Any
    linear: bool
    sampling: SamplingMode
    model: FiniteMDP | None
    reward_range: tuple[float, float] | None
    horizon: int | None = None
    effective_horizon: float | None = None
    value_range: tuple[float, float] | None = None
    sync_every: int | None = None

    @property
    def effective_gamma(self) -> float:
        """The discount for a default stepsize: 1 − 1/`effective_horizon`, or else `gamma`."""
        return self.gamma if self.effective_horizon is None else 1 - 1 / self.effective_horizon

    @property
    def effective_gap(self) -> float:
        """1 − `effective_gamma`, without rounding error."""
        return 1 - self.gamma if self.effective_horizon is None else 1 / self.effective_horizon

    @cached_property
    def chain(self) -> SamplingChain:
        """The Markov chain of the samples. An adaptive behavior is replaced by the uniform one."""
        if self.model is None:
            raise NotApplicable("task.chain requires a model, but there is no model.")
        behavior = build_uniform_policy(self.legal) if self.behavior is None else self.behavior
        return SamplingChain(self.model, behavior, self.sampling)

    def replace_chain(self, chain: SamplingChain) -> Task:
        """Return this task with the samples of `chain`."""
        task = replace(self, behavior=None if self.behavior is None else chain.behavior)
        vars(task)["chain"] = chain
        return task

    @cached_property
    def explorer(self) -> AdaptiveBehavior:
        """The behavior policy, as the kernels that select actions."""
        if isinstance(self.exploration, Optimistic):  # Each run gets a copy of the weights.
            return create_planned_behavior(np.ones(self.legal.shape))
        if isinstance(self.exploration, EpsilonGreedy):
            return create_behavior(exploration.create_epsilon_greedy, self.exploration.epsilon)
        if isinstance(self.exploration, Softmax):
            return create_behavior(exploration.create_softmax, self.exploration.temperature)
        return exploration.create_table_behavior(self.behavior)  # type: ignore[arg-type]


class Rule(NamedTuple):
    """A sampled update and its arguments, written for one learner.

    `params` and `memory` are numbers, arrays, None, or tuples of those. All learners share a
    read-only array, and each learner gets a copy of a writable one.

    Attributes:
        update: The kernel `update(params, estimate, memory, step)`.
        params: The constants of the update.
        memory: The initial state that the update keeps between steps.
        explorer: Replaces the behavior policy, for an algorithm that learns one.
        adjust: A Python function `adjust(estimate, memory)` that changes one learner's arrays in
            place, at step 100 and whenever its step count has grown by another 10%.
    """

    update: Callable[..., None]
    params: Any
    memory: Any = None
    explorer: AdaptiveBehavior | None = None
    adjust: Callable[[EstimateState, Any], None] | None = None


@dataclass(frozen=True)
class Algorithm(ABC):
    """The base class of algorithms. Subclass it as a frozen dataclass whose fields are settings.

    Only `rule` is required; `operator` adds errors and bounds. The defaults of the attributes
    describe one-step, off-policy evaluation of discounted action values. Override them as class
    attributes, or as properties if they depend on the settings.

    Attributes:
        estimates_action_values: Whether it estimates action values rather than state values.
        control: Whether it seeks the optimal policy when `policy=` is omitted.
        maximizes: Whether its target maximizes over actions, so that a table converges to Q*.
        discounted: False for the average-reward criterion, which has no `gamma`.
        on_policy: Whether the behavior policy must equal the evaluated policy.
        uses_importance_ratio: Whether the update reads `step.chance`.
        has_behavior_dependent_fixed_point: Whether its tabular fixed point depends on the behavior
            policy.
        window: The number of steps that one target spans.
        uses_trace: Whether the update calls `mark` and `credit`.
        has_matrix_gain: Whether its update is independent of the scale of the features, so that
            they do not change its default stepsize.
        takes_features: Whether it accepts `features=`.
        takes_horizon: Whether it accepts `horizon=`, and then learns an (H, S, A) table.
        supports_federation: Whether its memory stays valid when agents average their estimates.
        sampling_modes: The supported sampling modes, with the default first.
        default_behavior: The behavior policy in control if `behavior=` is omitted. None is
            uniform, or `Optimistic()` for a table that supports it and has no model.
        is_model_based: Whether its values are solved from the transition counts, not updated.
    """

    # What it estimates.
    estimates_action_values: ClassVar[bool] = True
    control: ClassVar[bool] = False
    maximizes: ClassVar[bool] = False
    discounted: ClassVar[bool] = True
    # How its update uses the samples.
    on_policy: ClassVar[bool] = False
    uses_importance_ratio: ClassVar[bool] = False
    has_behavior_dependent_fixed_point: ClassVar[bool] = False
    window: ClassVar[int] = 1
    uses_trace: ClassVar[bool] = False
    has_matrix_gain: ClassVar[bool] = False
    is_model_based: ClassVar[bool] = False
    # Which common settings it supports.
    takes_features: ClassVar[bool] = True
    takes_horizon: ClassVar[bool] = False
    supports_federation: ClassVar[bool] = True
    sampling_modes: ClassVar[tuple[SamplingMode, ...]] = tuple(SamplingMode)
    default_behavior: ClassVar[EpsilonGreedy | Optimistic | None] = None

    @property
    def prediction(self) -> bool:
        """Whether the algorithm accepts `policy=`. By default a control algorithm does not."""
        return not self.control

    @property
    def supports_optimism(self) -> bool:
        """Whether the algorithm accepts `behavior=Optimistic()`: it learns Q* off-policy."""
        return self.maximizes and not (self.on_policy or self.uses_importance_ratio)

    @abstractmethod
    def rule(self, task: Task, estimate: EstimateState) -> Rule:
        """Build the sampled update.

        Args:
            task: The problem to solve.
            estimate: The initial estimate of one learner.

        Returns:
            The kernel, its parameters and its initial memory.

        Raises:
            ValueError: If the settings do not support `task`.
        """

    def operator(self, task: Task) -> Operator:
        """Build the mean operator, from which errors and bounds are derived.

        Args:
            task: The problem to solve. The expectation is taken under `task.chain`.

        Returns:
            The operator.

        Raises:
            NotApplicable: If the algorithm defines no operator for `task`.
        """
        raise NotApplicable(f"{type(self).__name__} defines no operator.")

    def compute_default_stepsize(self, task: Task) -> Stepsize:
        """Return the default stepsize for a table. The default for features is derived from it."""
        return build_per_visit_stepsize(task.effective_gap)

    def get_bootstrap_policy(self, task: Task) -> Floats | EpsilonGreedy | Softmax | None:
        """Return the policy whose values the targets estimate, or None for the greedy one."""
        return task.policy

    def get_bound_unavailable_reason(self, task: Task) -> str | None:
        """Return why the operator determines the fixed point but no error bound, or None."""
        return None

    def get_forecast_unavailable_reason(self, task: Task) -> str | None:
        """Return why the operator cannot forecast the error either, or None."""
        return self.get_bound_unavailable_reason(task)

    # The remaining hooks receive all learners: each writable array has the axes (run, agent) first.

    def get_weights(self, estimate: EstimateState, memory: Any) -> Floats:
        """Return the weights that the agent reports, given its `estimate` and `memory`."""
        return compute_reported_weights(estimate)

    def get_policies(self, memory: Any) -> Floats | None:
        """Return the learned (S, A) policies, or None if the policy is the greedy one."""
        return None

    def metrics(self, memory: Any) -> dict[str, float]:
        """Compute additional metrics at a logged step.

        Args:
            memory: The memory of all learners.

        Returns:
            The value of each metric, by tag.
        """
        return {}

    # `learn_from` uses these hooks to converge on a dataset. It calls the first two on built-in
    # classes only, because a user's subclass may have another fixed point than its base class.

    def has_exact_fixed_point(self, task: Task) -> bool:
        """Return whether a table converges to the policy's values or to the optimal values."""
        return False

    def get_batch_algorithm(self) -> Algorithm:
        """Return an algorithm with the same fixed point and no second set of learned weights."""
        return self

    def restrict_actor(self, memory: Any, restrict: Callable[[Floats], Floats]) -> None:
        """Replace each policy in `memory` by `restrict(policy)`, which takes dataset actions."""
        if (policies := self.get_policies(memory)) is not None:
            policies[...] = restrict(policies)

    def load_actor(self, memory: Any, policy: Floats) -> None:  # noqa: B027
        """Set the learned policy, if there is one, to each nonzero row of the (S, A) `policy`."""

    def load_memory(self, memory: Any, weights: Floats) -> None:  # noqa: B027
        """Make any sums of samples in `memory` consistent with the converged `weights`."""

    def set_gain(  # noqa: B027
        self, task: Task, params: Any, memory: Any, block: TransitionBatch, weights: Floats
    ) -> None:
        """Set the gain estimate, if there is one, to match `weights` on the rows of `block`.

        `params` is None until `weights` has converged.
        """


def build_per_visit_stepsize(gap: float, first: float = 1.0) -> Stepsize:
    """Return a stepsize that starts at `first`, for a target with contraction factor 1 − `gap`.

    The stepsize a/(n + h) has the optimal rate if a·gap > 1/2. If `gap` is 0, as at gamma = 1,
    the exponent is 0.75, which converges for any contraction factor.
    """
    if gap > 0:
        a = 2 / gap
        return PerVisit(a, a / first, 1.0)
    h = 20 / first
    return PerVisit(first * h**0.75, h, 0.75)
