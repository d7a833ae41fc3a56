"""Measure the intervals, the safe improvement and the speed that docs/offline.md reports.

Usage: python experiments/offline_studies.py STUDY [PROBLEM ...] [--datasets N] [--episodes N ...]
"""

import argparse
import time

import numpy as np
from offline_problems import BUILDERS, build_softmax
from scipy import sparse
from scipy.sparse.linalg import bicgstab

import sa_rl
from sa_rl.offline.approximate import approximate_value
from sa_rl.offline.dataset import index_dataset
from sa_rl.offline.empirical import EmpiricalModel
from sa_rl.offline.improvement import DEFAULT_MIN_COUNT
from sa_rl.offline.safe_iteration import fit_improved_policy

DELTA = 0.05


def solve_chain(matrix, rewards):
    if len(rewards) <= 100:
        return np.linalg.solve(np.eye(len(rewards)) - matrix.toarray(), rewards)
    return bicgstab(sparse.eye_array(len(rewards)) - matrix, rewards, rtol=1e-8)[0]


def compute_plug_in(rows, policy, gamma, episode_weights):
    """Return the plug-in value with weighted episodes, independently of the package."""
    weights, size = np.repeat(episode_weights, rows.episode_lengths), len(policy)
    counts = np.bincount(rows.pairs, weights, policy.size).reshape(policy.shape)
    logged = policy * (counts > 0)
    logged /= np.maximum(logged.sum(axis=1, keepdims=True), 1e-300)
    weights = weights * (logged / np.maximum(counts, 1)).take(rows.pairs)
    entries = rows.states * size + rows.next_states
    matrix = np.bincount(entries, weights * ~rows.terminated, size**2).reshape(size, size)
    rewards = np.bincount(rows.states, weights * rows.rewards, size)
    values = solve_chain(sparse.csr_array(matrix) * min(gamma, 1 - 1e-9), rewards)
    return np.average(values[rows.states[rows.first_rows]], weights=episode_weights)


def compute_bootstrap_width(rows, policy, gamma, rng):
    count = len(rows.first_rows)
    resamples = (np.bincount(rng.integers(count, size=count), minlength=count) for _ in range(200))
    values = [compute_plug_in(rows, policy, gamma, weights) for weights in resamples]
    return np.ptp(np.quantile(values, [DELTA / 2, 1 - DELTA / 2]))


def study_coverage(problem, episode_count, dataset_count, rng):
    """Measure the approximate intervals of a value and of a difference."""
    policies = problem.target_policy, problem.logging_policy
    value, baseline_value = map(problem.compute_value, policies)
    hits, widths, bootstrap_widths = [], [], []
    for index in range(dataset_count):
        rows, _ = index_dataset(problem.sample_dataset(episode_count, rng), policy=policies[0])
        model = EmpiricalModel(rows, problem.gamma)
        evaluations = [model.evaluate_policy(policy) for policy in policies]
        settings = rows.start_distribution, episode_count, problem.value_range, DELTA
        low, high = approximate_value(model, evaluations[:1], *settings).interval
        difference = approximate_value(model, evaluations, *settings).interval
        hits.append(
            [low <= value <= high, difference[0] <= value - baseline_value <= difference[1]]
        )
        if index < 3:
            widths.append(high - low)
            bootstrap_widths.append(compute_bootstrap_width(rows, policies[0], problem.gamma, rng))
    coverage = np.mean(hits, axis=0)
    return (
        f"value covered {coverage[0]:.1%}, difference covered {coverage[1]:.1%}, "
        f"width / bootstrap {sum(widths) / sum(bootstrap_widths):.2f}"
    )


def compute_bernstein_interval(problem, rows):
    """Return per-decision importance sampling with Maurer and Pontil's bound, within the range.

    The sample range is that of the longest logged episode, which favors this peer.
    """
    lengths = rows.episode_lengths
    steps = np.arange(len(rows.rewards)) - np.repeat(rows.first_rows, lengths)
    log_ratios = np.log(problem.target_policy.take(rows.pairs) / rows.propensities)
    totals = log_ratios.cumsum()
    ratios = np.exp(totals - np.repeat((totals - log_ratios)[rows.first_rows], lengths))
    samples = np.add.reduceat(ratios * problem.gamma**steps * rows.rewards, rows.first_rows)
    growth = problem.gamma * np.exp(log_ratios.max())
    terms = np.exp(log_ratios.max()) * growth ** np.arange(lengths.max())
    sample_range = terms.max() if rows.terminated.any() else terms.sum()
    logarithm, count = np.log(4 / DELTA), len(samples)
    margin = np.sqrt(2 * samples.var(ddof=1) * logarithm / count)
    margin += 7 * sample_range * logarithm / (3 * (count - 1))
    return np.clip(samples.mean() + np.array([-margin, margin]), *problem.value_range)


def study_bounds(problem, episode_count, dataset_count, rng):
    """Measure the proven bounds, with propensities."""
    value, results = problem.compute_value(problem.target_policy), []
    for _ in range(dataset_count):
        dataset = problem.sample_dataset(episode_count, rng)
        estimate = sa_rl.estimate_policy_value(
            dataset, problem.target_policy, gamma=problem.gamma, value_range=problem.value_range
        )
        rows, _ = index_dataset(dataset, policy=problem.target_policy)
        low, high = estimate.lower_bound, estimate.upper_bound
        peer_width = np.ptp(compute_bernstein_interval(problem, rows))
        results.append([low <= value <= high, high - low, peer_width])
    coverage, width, peer_width = np.mean(results, axis=0)
    return f"covered {coverage:.1%}, width {width:.3f}, empirical Bernstein {peer_width:.3f}"


def fit_spibb(model, baseline, threshold=20):
    """Return the policy of Π_b-SPIBB, by policy iteration in the empirical model."""
    is_free = (model.pair_counts >= threshold).reshape(baseline.shape)
    policy = baseline
    for _ in range(30):
        q = model.compute_action_values(model.evaluate_policy(policy)).reshape(baseline.shape)
        updated = baseline * ~is_free
        best_actions = np.where(is_free, q, -np.inf).argmax(axis=1)
        updated[np.arange(len(q)), best_actions] += (baseline * is_free).sum(axis=1)
        if np.array_equal(updated, policy):
            break
        policy = updated
    return policy


def study_improvement(problem, episode_count, dataset_count, rng):
    """Measure the true gain of `improve_policy(...).policy`, without its held-out assessment."""
    baseline, gains = problem.logging_policy, []
    baseline_value = problem.compute_value(baseline)
    for _ in range(dataset_count):
        rows, _ = index_dataset(problem.sample_dataset(episode_count, rng), baseline=baseline)
        model = EmpiricalModel(rows, problem.gamma)
        policies = (
            fit_improved_policy(model, baseline, rows.start_distribution, DEFAULT_MIN_COUNT, DELTA),
            fit_spibb(model, baseline),
        )
        gains.append([problem.compute_value(policy) - baseline_value for policy in policies])
    losses, means = np.mean(np.array(gains) < -1e-9, axis=0), np.mean(gains, axis=0)
    error = np.diff(gains).std() / np.sqrt(dataset_count)
    return (
        f"worse {losses[0]:.1%} (SPIBB {losses[1]:.1%}), gain {means[0]:.5f} "
        f"(SPIBB {means[1]:.5f}, standard error of the difference {error:.5f})"
    )


def study_expert(problem, *arguments):
    """Measure the improvement of a baseline that is nearly optimal."""
    advantages = problem.optimal_q - problem.optimal_q.mean(axis=1, keepdims=True)
    problem.logging_policy = build_softmax(3 * advantages / advantages.std())
    return study_improvement(problem, *arguments)


def study_uniform(problem, *arguments):
    """Measure the improvement of a baseline that says nothing about the best action."""
    problem.logging_policy = build_softmax(0 * problem.optimal_q, problem.logging_policy > 0)
    return study_improvement(problem, *arguments)


def study_speed(problem, episode_count, _, rng):
    """Measure the CPU time from a DataFrame to an estimate, and that of 200 bootstraps."""
    import pandas as pd

    dataset, policy = problem.sample_dataset(episode_count, rng), problem.target_policy
    names = "states", "actions", "rewards", "next_states", "terminated", "truncated"
    frame = pd.DataFrame({name: getattr(dataset, name) for name in names})

    def measure_seconds(**options):
        start_time = time.process_time()
        sa_rl.estimate_policy_value(frame, policy, gamma=problem.gamma, **options)
        return time.process_time() - start_time

    first_seconds = measure_seconds(value_range=problem.value_range)
    seconds = measure_seconds(), measure_seconds(value_range=problem.value_range)
    start_time = time.process_time()
    compute_bootstrap_width(index_dataset(frame, policy=policy)[0], policy, problem.gamma, rng)
    return (
        f"{len(frame):,} rows: {seconds[0]:.2f} s, with bounds {seconds[1]:.2f} s (first call "
        f"{first_seconds:.2f} s), bootstrap {time.process_time() - start_time:.2f} s"
    )


STUDIES = {
    "coverage": study_coverage,
    "bounds": study_bounds,
    "improvement": study_improvement,
    "expert": study_expert,
    "uniform": study_uniform,
    "speed": study_speed,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("problems", nargs="*", choices=BUILDERS)
    parser.add_argument("--datasets", type=int, default=200)
    parser.add_argument("--episodes", type=int, nargs="+", default=[1000])
    options = parser.parse_args()
    for name in options.problems or BUILDERS:
        for episode_count in options.episodes:
            rng = np.random.default_rng(episode_count)
            result = STUDIES[options.study](
                BUILDERS[name](name), episode_count, options.datasets, rng
            )
            print(f"{name}, {episode_count:,} episodes: {result}", flush=True)
