"""The metrics of the current run state, by tag. An unavailable metric raises an exception."""

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from sa_rl._util.types import Floats
from sa_rl.analysis.errors import Analysis
from sa_rl.mdp.model import FiniteMDP
from sa_rl.sa.operator import NotApplicable
from sa_rl.tracking import tags
from sa_rl.tracking.history import Row, summarize_errors, summarize_values
from sa_rl.training.estimate_reader import FIRST_RUN

if TYPE_CHECKING:
    from sa_rl.bounds.certificate import Certificate

# For a larger table, an unrequested certificate would use more memory than training does.
_MAX_CERTIFIED_PAIR_COUNT = 10**6


class ExactReturns:
    """Evaluates policies from the start distribution: their return, or gain if `gamma` is None."""

    def __init__(self, model: FiniteMDP, gamma: float | None, horizon: int | None = None) -> None:
        self._model, self._gamma, self._horizon = model, gamma, horizon
        self._cache: dict[bytes, float] = {}

    def __call__(self, policies: Floats) -> Floats:
        """Return the value of each of `policies`, reusing the results of the previous call."""
        previous, self._cache = self._cache, {}
        keys = [policy.tobytes() for policy in policies]
        for key, policy in zip(keys, policies, strict=True):
            if key not in self._cache:
                self._cache[key] = (
                    previous[key] if key in previous else self._evaluate_policy(policy)
                )
        return np.array([self._cache[key] for key in keys])

    def _evaluate_policy(self, policy: Floats) -> float:
        from sa_rl.mdp.average import compute_start_gain
        from sa_rl.mdp.planning import evaluate
        from sa_rl.mdp.policies import build_policy_table
        from sa_rl.mdp.solvers.policies import encode_one_hot

        if self._gamma is None:
            return compute_start_gain(self._model, build_policy_table(policy, self._model.legal))
        if self._horizon is not None:  # (H, S) actions can have the shape of an (S, A) table.
            policy = encode_one_hot(policy.astype(np.int64), self._model.legal)
        return evaluate(self._model, policy, self._gamma, horizon=self._horizon).start_value

    @cached_property
    def optimum(self) -> float:
        """The value of an optimal policy."""
        from sa_rl.mdp.average import solve_average
        from sa_rl.mdp.planning import solve

        if self._gamma is None:
            return float(solve_average(self._model).gain)
        return solve(self._model, self._gamma, horizon=self._horizon).start_value


class MetricCollector:
    """Measures one agent's runs, and retains what it needs from one logged step to the next.

    Attributes:
        last_certificate: The result of the latest `measure_certificate`.
    """

    def __init__(self, analysis: Analysis) -> None:
        self._analysis, self._resolved = analysis, analysis.resolved
        self._state = analysis.run_state
        self.last_certificate: Certificate | None = None
        self._episode_count, self._return_sum = 0, 0.0
        self._previous_weights: Floats | None = None

    def measure_rollouts(self) -> Row:
        """Return the episode count, and the mean return of the episodes since the last call."""
        count = int(self._state.episode_counts.sum())
        return_sum = float(self._state.episode_return_sums.sum())
        row = {tags.EPISODES: count / self._resolved.config.n_runs} if count else {}
        if (new_count := count - self._episode_count) > 0:
            row[tags.EPISODE_RETURN] = (return_sum - self._return_sum) / new_count
        self._episode_count, self._return_sum = count, return_sum
        return row

    def measure_algorithm(self) -> Row:
        """Return the algorithm's own metrics, and those of a federation."""
        learners = self._state.learners
        row = self._resolved.algorithm.metrics(learners.state.memory)
        if learners.federation is not None:
            row["federation/rounds"] = self._state.step_count // learners.federation.period
            row["federation/spread"] = float(learners.federation.spread.mean())
        return row

    def measure_value_change(self) -> Row:
        """Return the maximum change in a weight of the first run since the last call."""
        weights = self._analysis.reader.get_weights(FIRST_RUN)[0].copy()
        previous, self._previous_weights = self._previous_weights, weights
        if previous is None:
            return {}
        return {tags.VALUE_CHANGE: float(np.abs(weights - previous).max())}

    def measure_errors(self, weights: Floats | None = None) -> Row:
        """Return the distances to the fixed point: of a snapshot `weights`, or of the runs now."""
        errors = self._analysis.compute_errors(None, "fixed_point", weights)
        return summarize_errors(tags.ERROR, errors)

    def measure_true_errors(self, row: Row, weights: Floats | None = None) -> Row:
        """Return the distances to the true values, which are in `row` if there is no bias."""
        if tags.ERROR in row and self._bias == 0:
            error_tags = (tag for tag in row if tag.startswith(tags.ERROR))
            summary = {tag.replace(tags.ERROR, tags.TRUE_ERROR): row[tag] for tag in error_tags}
        else:
            errors = self._analysis.compute_errors(None, "true", weights)
            summary = summarize_errors(tags.TRUE_ERROR, errors)
        # If the fixed point is approximate, so is its bias, which is then not logged.
        has_exact_bias = tags.ERROR in row and self._analysis.operator.root_error == 0
        return {**summary, tags.BIAS: self._bias} if has_exact_bias else summary

    @cached_property
    def _bias(self) -> float:
        return self._analysis.compute_fixed_point_bias()

    def measure_certificate(self) -> Row:
        """Return the metrics of the first run's certificate, unless the table is too large."""
        self._analysis.require_own_certificate()
        task = self._resolved.tasks[0]
        if task.legal.size * (task.horizon or 1) > _MAX_CERTIFIED_PAIR_COUNT:
            return {}
        self.last_certificate = certificate = self._analysis.compute_certificate(tags.DELTA)
        row = {tags.CERTIFICATE: certificate.error}
        row[tags.COVERED_STATES] = float(certificate.covered.sum())
        if certificate.policy_loss is not None:
            row[tags.POLICY_LOSS] = certificate.policy_loss
        if certificate.optimal_actions is not None:
            row[tags.OPTIMAL_STATES] = float(certificate.count_solved_states())
        return row

    def compute_policy_returns(self, run_count: int) -> Floats:
        """Return the exact return of the policy of each of the first `run_count` runs."""
        if self._state.learners.find_first_divergence():
            raise NotApplicable("A run has diverged, so its policy is undefined.")
        return self._exact_returns(self._analysis.reader.compute_policies(slice(run_count)))

    def measure_policy_return(self, run_count: int) -> Row:
        """Return the mean exact return of the policies of the first `run_count` runs."""
        return summarize_values(tags.RETURN, self.compute_policy_returns(run_count))

    def measure_optimal_return(self) -> Row:
        """Return the optimal return, in control with a model."""
        if self._resolved.tasks[0].policy is not None or self._resolved.environment.model is None:
            return {}
        return {tags.OPTIMAL_RETURN: self._exact_returns.optimum}

    @cached_property
    def _exact_returns(self) -> ExactReturns:
        if self._resolved.environment.model is None:
            raise NotApplicable("An exact return requires a model.")
        config = self._resolved.config
        return ExactReturns(self._resolved.environment.model, config.gamma, config.horizon)
