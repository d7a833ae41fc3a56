"""The read-only interface of `Agent`: its values, policies, errors, bounds and report."""

from __future__ import annotations  # Or `inspect.signature` needs the names imported for typing.

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from sa_rl._util.html_tables import render_paragraph
from sa_rl._util.types import Floats, Ints
from sa_rl.analysis.errors import Analysis
from sa_rl.analysis.report import describe_settings
from sa_rl.analysis.value_table import (
    build_value_map,
    build_value_table,
    get_action_labels,
    get_state_labels,
)
from sa_rl.mdp.labeled_results import Columns, LabeledResult
from sa_rl.monitoring.monitor import Monitor
from sa_rl.sa.operator import NotApplicable, Operator
from sa_rl.sa.stepsizes import Stepsize
from sa_rl.training.estimate_reader import ALL_RUNS, FIRST_RUN
from sa_rl.training.resolution import ResolvedConfig
from sa_rl.training.run_state import RunState

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from sa_rl.bounds.best import BestBound
    from sa_rl.bounds.bound import Bound
    from sa_rl.bounds.certificate import Certificate, PolicyCertificate
    from sa_rl.tracking.report import Report


class AgentResults(LabeledResult):
    """The components of an agent, and the methods that read them. `Agent` adds learning.

    Attributes:
        config: The validated settings.
        resolved: The configuration derived from the settings and the environment.
        run_state: The mutable state of all runs.
        analysis: Computes errors, bounds, forecasts and certificates.
        monitor: Maintains the history and the TensorBoard run.
        name: The name in logs and reports.
        algorithm: The algorithm.
        environment: The opened environment.
        model: Its model, or None.
        task: The problem that the algorithm solves; the first agent's in a federation.
        gamma: The discount, or None for average reward.
        horizon: The number of periods, or None if the horizon is infinite.
        n_runs: The number of independent runs.
        seed: The seed of all runs.
    """

    def __init__(self, resolved: ResolvedConfig) -> None:
        self.config = config = resolved.config
        self.resolved, self.run_state = resolved, RunState(resolved)
        self.analysis = Analysis(resolved, self.run_state)
        self.monitor = Monitor(self.analysis)
        self.name, self.algorithm, self.task = config.name, config.algorithm, resolved.tasks[0]
        self.environment, self.model = resolved.environment, resolved.environment.model
        self.gamma, self.n_runs, self.seed = config.gamma, config.n_runs, config.seed
        self.horizon, self._reader = config.horizon, self.analysis.reader

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
        *,
        period: int = 0,
    ) -> tuple[Any, None]:
        """Return the first run's action, with the signature of Stable-Baselines3's `predict`.

        Args:
            observation: One observation, or a batch.
            state: Ignored.
            episode_start: Ignored.
            deterministic: If True, take the most probable action of a stochastic policy instead
                of sampling it. A greedy policy is always deterministic.
            action_masks: The allowed actions, for one observation or for each in the batch.
            period: With a horizon, the number of steps already taken in the episode.

        Returns:
            The action or the batch of actions, and None.

        Raises:
            ValueError: If `observation` or `period` is out of range, or a mask allows no action.
        """
        states, is_batch = self._reader.parse_observations(observation)
        indices = self._reader.select_actions(states, deterministic, action_masks, period)
        actions = self.environment.actions
        action = actions.get_elements(indices) if is_batch else actions.get_element(int(indices[0]))
        return self.run_state.dataset.labels.decode_actions(action, self.environment), None

    def value_of(self, observation: Any, *, period: int = 0) -> Any:
        """Return the first run's estimate at an observation.

        Args:
            observation: One observation, or a batch.
            period: With a horizon, the number of steps already taken in the episode.

        Returns:
            The state value or the action values, with a leading axis for a batch.

        Raises:
            ValueError: If `observation` is not in the space.
        """
        states, is_batch = self._reader.parse_observations(observation)
        values = self._reader.compute_state_values(states, period)
        values = values if self.algorithm.estimates_action_values else values[:, 0]
        return values if is_batch else values[0]

    @property
    def source(self) -> str:
        """The origin of the latest samples: "model", "live" or "log" (a dataset)."""
        return self.run_state.origin.value

    @property
    def stepsize(self) -> Stepsize:
        """The stepsize; the first run's current one if the default adapts to the samples."""
        return self.run_state.stepsize

    @property
    def values(self) -> Floats:
        """The first run's values: (S,), (S, A) or (H, S, A). Illegal actions have −inf."""
        return self._reader.compute_values(FIRST_RUN)[0]

    @property
    def all_values(self) -> Floats:
        """The `values` of every run, stacked on the first axis."""
        return self._reader.compute_values(ALL_RUNS)

    @property
    def weights(self) -> Floats:
        """The first run's parameters, as a flat array."""
        return self._reader.get_weights(FIRST_RUN)[0].copy()

    @property
    def all_weights(self) -> Floats:
        """The `weights` of every run, stacked on the first axis."""
        return self._reader.get_weights(ALL_RUNS).copy()

    @property
    def policy(self) -> Any:
        """The first run's greedy action indices, (S,) or (H, S), or its probabilities (S, A)."""
        return self._reader.compute_policies(FIRST_RUN)[0]

    @property
    def all_policies(self) -> Any:
        """The `policy` of every run, stacked on the first axis."""
        return self._reader.compute_policies(ALL_RUNS)

    @property
    def state_labels(self) -> Sequence[Hashable]:
        """The label of each row of `values`: the model's, a dataset's, or the observations."""
        return get_state_labels(self.analysis)

    @property
    def action_labels(self) -> Sequence[Hashable]:
        """The label of each action index in `values` and `policy`."""
        return get_action_labels(self.analysis)

    @property
    def num_timesteps(self) -> int:
        """The number of steps of each run; the maximum if the runs stopped after episodes."""
        return self.run_state.step_count

    @property
    def episodes(self) -> Ints:
        """The number of episodes that each run has finished."""
        return self.run_state.episode_counts

    @property
    def episode_return_sum(self) -> Floats:
        """The undiscounted reward of each run's finished episodes."""
        return self.run_state.episode_return_sums

    @property
    def history(self) -> dict[str, Floats]:
        """The logged metrics by tag. The column "step" holds their step counts."""
        return self.monitor.history

    @property
    def operator(self) -> Operator:
        """The mean operator and its constants. It requires a model."""
        return self.analysis.operator

    @property
    def start(self) -> Floats:
        """The initial estimate, in the operator's coordinates."""
        return self.analysis.start

    def get_bound_unavailable_reason(self) -> str | None:
        """Return why no a-priori bound applies to this agent, or None."""
        return self.analysis.get_bound_unavailable_reason()

    def errors(self, norm: str | None = None, to: str = "fixed_point") -> Floats:
        """Compute each run's exact error over all reachable states.

        Args:
            norm: "sup", "rms" or "span". The default is "sup", or "span" for average reward.
            to: "fixed_point" for the algorithm's fixed point, or "true" for the true values.

        Returns:
            An array with one distance for each run.

        Raises:
            NotApplicable: If there is no model, or if `to="fixed_point"` and the algorithm has no
                operator.
        """
        return self.analysis.compute_errors(norm, to)

    def bounds(
        self, steps: ArrayLike | None = None, delta: float = 0.05, *, all_times: bool = False
    ) -> dict[str, Bound]:
        """Compute the a-priori bounds on `errors()`.

        Args:
            steps: A step count or an array of them; by default `num_timesteps`.
            delta: The failure probability of the high-probability bounds.
            all_times: Whether those bounds must hold at all steps simultaneously.

        Returns:
            Each bound by name. One that does not apply is infinite, and its `reason` says why.

        Raises:
            ValueError: If `steps` or `delta` is out of range.
        """
        return self.analysis.compute_bounds(steps, delta, bool(all_times))

    def compute_best_bound(self, steps: ArrayLike | None = None, delta: float = 0.05) -> BestBound:
        """Compute the smallest proven bound on one run's error, which is logged as `bound/best`.

        Args:
            steps: A step count or an array of them; by default `num_timesteps`.
            delta: The failure probability at each step.

        Returns:
            The minimum of `bounds()`, where a bound on the root mean square is divided by √delta.

        Raises:
            ValueError: If `steps` or `delta` is out of range.
        """
        return self.analysis.select_best_bound(self.bounds(steps, delta), delta)

    def forecast(self, steps: ArrayLike | None = None, norm: str | None = None) -> float | Floats:
        """Estimate the root mean square of `errors()`. The estimate is not a guarantee.

        Args:
            steps: A step count or an array of them; by default `num_timesteps`.
            norm: As in `errors`.

        Returns:
            The estimate, in the shape of `steps`.

        Raises:
            NotApplicable: If the samples do not follow a fixed Markov chain of a known model.
        """
        return self.analysis.compute_forecast(self.num_timesteps if steps is None else steps, norm)

    def certify(
        self,
        delta: float = 0.05,
        *,
        run: int = 0,
        reward_range: tuple[float, float] | None = None,
        value_range: tuple[float, float] | None = None,
    ) -> Certificate:
        """Bound one run's error from its samples alone, at all steps simultaneously.

        Args:
            delta: The failure probability.
            run: The index of the run, which must be less than `certified_runs`.
            reward_range: The minimum and maximum reward; by default the agent's or the model's.
            value_range: The minimum and maximum return of any trajectory; by default the agent's.

        Returns:
            An interval for each true value, and the resulting bound on the error.

        Raises:
            NotApplicable: If no range bounds the values, a sample contradicts a range, the space
                is not finite, or `certified_runs` is 0.
            ValueError: If `run` or a range is invalid.
        """
        ranges = {"reward_range": reward_range, "value_range": value_range}
        return self._add_labels(self.analysis.compute_certificate(delta, run, **ranges))

    def certify_policy(
        self,
        delta: float = 0.05,
        *,
        policy: Any = None,
        start: ArrayLike | None = None,
        run: int = 0,
        reward_range: tuple[float, float] | None = None,
        value_range: tuple[float, float] | None = None,
    ) -> PolicyCertificate:
        """Bound a policy's value and suboptimality from the start, at all steps simultaneously.

        Args:
            delta: The failure probability.
            policy: The policy to certify, in any form that `evaluate` accepts. By default it is the
                one with the maximum lower bound, which can differ from `agent.policy`.
            start: A state index or (S,) probabilities. By default it is the start distribution of
                the model, or else a confidence set around the observed starts.
            run: As in `certify`.
            reward_range: As in `certify`.
            value_range: As in `certify`.

        Returns:
            The policy, and bounds on its value, on the optimal value and on their difference.

        Raises:
            NotApplicable: As in `certify`.
            ValueError: If an argument is invalid.
        """
        ranges = {"reward_range": reward_range, "value_range": value_range}
        certificate = self.analysis.compute_policy_certificate(delta, run, policy, start, **ranges)
        return self._add_labels(certificate)

    def _add_labels[T: (Certificate, PolicyCertificate)](self, certificate: T) -> T:
        states, actions = self.state_labels, self.action_labels
        return replace(certificate, state_labels=states, action_labels=actions)

    def report(self) -> str:
        """Describe the settings, the measured errors, and which bounds apply and why.

        Returns:
            The report as text.
        """
        return str(self.build_report())

    def build_report(self) -> Report:
        """Return the content of `report()` as structured data."""
        return self.monitor.build_report()

    def settings(self) -> dict[str, Any]:
        """Return the agent's hyperparameters by name.

        Returns:
            Each value by name, as a number or a short string.
        """
        return describe_settings(self.resolved, self.run_state)

    def plot_values(self, *, period: int = 0) -> Figure:
        """Plot the first run's state values in `period`, and return the matplotlib figure."""
        from sa_rl.tracking.value_figures import build_values_figure  # It imports matplotlib.

        return build_values_figure(build_value_map(self.analysis, period))

    def plot_policy(self, *, period: int = 0) -> Figure:
        """Plot the first run's policy in `period`, and return the matplotlib figure."""
        from sa_rl.tracking.value_figures import build_policy_figure  # It imports matplotlib.

        return build_policy_figure(build_value_map(self.analysis, period))

    def to_columns(self) -> Columns:
        """Return the first run's action, value and action values in each state and period."""
        return build_value_table(self.analysis).to_columns()

    def _repr_html_(self) -> str:
        try:
            return super()._repr_html_()
        except NotApplicable:  # The observation space is not finite.
            return render_paragraph(repr(self))

    def __repr__(self) -> str:
        runs = f"{self.n_runs} run{'s' * (self.n_runs > 1)}"
        return f"<{self.name} on {self.environment.name}: {runs} of {self.num_timesteps:,} steps>"
