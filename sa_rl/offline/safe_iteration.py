"""Policy iteration that moves probability only between well-sampled actions.

As in SPIBB (Laroche, Trichelair and Tachet des Combes, 2019), rarely sampled pairs keep the
baseline's probabilities. The other actions are ranked by the posterior means of the model

    Q(s, a) = μ(s) + β · baseline(a | s) + ε(s, a),    ε ~ N(0, τ²),

whose β and τ are inferred from all states together. Shrinkage keeps a noisy estimate from winning a
maximum, and β lets a baseline that is usually right decide the close cases.
"""

import numpy as np
from scipy.special import ndtr, softmax

from sa_rl._util.types import Bools, Floats
from sa_rl.offline.empirical import EmpiricalModel, Evaluation
from sa_rl.training.dataset.coverage import normalize_rows

_MAX_ITERATION_COUNT = 20
_MARGINS = (0.0, 0.5, 1.0)
"""The required advantages, in posterior standard deviations, in the order they are tried."""
_PRIOR_SCALES = np.geomspace(1e-2, 2, 10)
"""The equally probable values of τ², relative to the variance of the estimates within states."""
_VARIANCE_PRIOR_COUNT = 20
"""Without this pooling, a pair whose few samples were all good would also seem precise."""


class _Posterior:
    """The posterior of the action values of the pairs whose probability may change.

    It is a mixture of normal distributions, defined up to a constant in each state. Each array has
    one row for each candidate prior variance.
    """

    def __init__(
        self, model: EmpiricalModel, evaluation: Evaluation, baseline: Floats, is_free: Bools
    ) -> None:
        self._baseline, self._is_free = baseline, is_free
        self._pairs = pairs = np.flatnonzero(is_free)
        sizes = np.unique(pairs // model.shape[1], return_counts=True)[1]
        offsets = sizes.cumsum() - sizes

        def center(terms: Floats, weights: Floats) -> Floats:
            totals = np.add.reduceat(weights, offsets, axis=-1)
            means = np.add.reduceat(weights * terms, offsets, axis=-1) / totals
            return terms - np.repeat(means, sizes, axis=-1)

        noise = model.estimate_action_value_variances(evaluation, _VARIANCE_PRIOR_COUNT)[pairs]
        estimates = model.compute_action_values(evaluation)[pairs]
        scale = float(np.mean(center(estimates, np.ones(len(pairs))) ** 2)) or 1.0
        self._tolerance = 1e-10 * np.abs(estimates).max()
        prior_variances = scale * _PRIOR_SCALES[:, None]
        weights = 1 / (prior_variances + noise)
        x, y = center(baseline.take(pairs), weights), center(estimates, weights)
        # β has the prior N(0, 4 · scale), which defines it where the baseline is uniform.
        precision = (weights * x**2).sum(axis=1, keepdims=True) + 1 / (4 * scale)
        slope = (weights * x * y).sum(axis=1, keepdims=True) / precision
        deviance = (weights * y**2 - np.log(weights)).sum(axis=1)
        deviance += np.log(np.add.reduceat(weights, offsets, axis=1)).sum(axis=1)
        deviance += (np.log(precision) - precision * slope**2)[:, 0]
        self._probabilities, shrinkage = softmax(-deviance / 2), noise * weights
        self._means = y - shrinkage * (y - slope * x)
        self._variances = prior_variances * shrinkage
        self._slope_errors = shrinkage * x / np.sqrt(precision)
        """The change in each mean if β changes by its standard error."""

    def build_policy(self, margin: float) -> Floats:
        """Return the policy that moves probability to each state's best modifiable action.

        Probability is taken from the actions whose value is lower by the threshold `margin`.
        """
        baseline, states = self._baseline, np.arange(len(self._baseline))
        mean, variance = np.zeros((2, *baseline.shape))
        mean[self._is_free] = self._probabilities @ self._means
        variance[self._is_free] = self._probabilities @ (self._variances + self._slope_errors**2)
        best = states, np.where(self._is_free, mean, -np.inf).argmax(axis=1)
        required_gaps = margin * np.sqrt(variance[best][:, None] + variance) + self._tolerance
        is_beaten = self._is_free & (mean[best][:, None] - mean > required_gaps)
        policy = baseline * ~is_beaten
        policy[best] += (baseline * is_beaten).sum(axis=1)
        return policy

    def compute_loss_probability(self, weights: Floats) -> float:
        """Return the posterior probability that the weighted sum of action values is negative.

        Each row of `weights` must sum to 0.
        """
        weights = weights.take(self._pairs)
        variances = self._variances @ weights**2 + (self._slope_errors @ weights) ** 2
        deviations = np.sqrt(np.maximum(variances, np.finfo(float).tiny))
        return float(self._probabilities @ ndtr(-(self._means @ weights) / deviations))


def fit_improved_policy(
    model: EmpiricalModel, baseline: Floats, start: Floats, min_count: int, delta: float
) -> Floats:
    """Return a policy that improves on `baseline` in `model`, or else `baseline` itself.

    The posterior probability of a lower value from `start` is below `delta`. Pairs with fewer than
    `min_count` samples keep the probability of `baseline`.
    """
    is_free = (model.pair_counts >= min_count).reshape(model.shape)
    is_free &= (is_free.sum(axis=1) > 1)[:, None]
    if not is_free.any():
        return baseline
    initial = model.evaluate_policy(baseline)
    initial_posterior = _Posterior(model, initial, baseline, is_free)
    initial_value = initial.compute_start_value(start)
    for margin in _MARGINS:
        iterates, posterior, value = [initial], initial_posterior, initial_value
        for _ in range(_MAX_ITERATION_COUNT):
            policy = posterior.build_policy(margin)
            if np.array_equal(policy, iterates[-1].policy):
                break
            evaluation = model.evaluate_policy(policy)
            # Shrinkage makes the iteration non-monotone, and at gamma = 1 it can close a loop.
            if not value < (next_value := evaluation.compute_start_value(start)) < np.inf:
                break
            iterates.append(evaluation)
            posterior, value = _Posterior(model, evaluation, baseline, is_free), next_value
        for evaluation in reversed(iterates[1:]):
            # The gain is the new occupancy times the advantage under the baseline, whose Q is not
            # inflated by a maximum.
            change = evaluation.compute_occupancy(start)[:, None] * (evaluation.policy - baseline)
            if initial_posterior.compute_loss_probability(change) < delta:
                return evaluation.policy
    return baseline


def estimate_logging_policy(model: EmpiricalModel) -> Floats:
    """Estimate the behavior policy as the action frequencies of each state in `model`.

    A state with no samples gets the frequencies pooled over all states.
    """
    counts = model.pair_counts.reshape(model.shape)
    return normalize_rows(np.where(counts.any(axis=1, keepdims=True), counts, counts.sum(axis=0)))
