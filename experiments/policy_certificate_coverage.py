"""Count how often a policy certificate is false, when each run stops as soon as it is small.

The problem has a rare large reward, a rare start state and tied actions, and the agent has no
model. Run `python experiments/policy_certificate_coverage.py [DELTA]`.
"""

import sys
from functools import cache

import numpy as np
from policy_certificate_steps import hide_model

import sa_rl
from sa_rl.agents import QLearning

RUN_COUNT, GAMMA, THRESHOLD = 1000, 0.9, 0.35
CHECKED_STEPS = [200, 30_000, 40_000, 50_000, 65_000, 100_000]
# Each row is (state, action, probability, next state, reward, terminated).
OUTCOMES = [
    # The two actions of the usual start state are tied.
    (0, 0, 1.0, 1, 0.5, False),
    (0, 1, 0.5, 1, 0.0, False),
    (0, 1, 0.5, 1, 1.0, False),
    # The optimal action looks worse until its rare reward is observed.
    (1, 0, 0.01, 1, 20.0, True),
    (1, 0, 0.99, 1, 0.0, True),
    (1, 1, 1.0, 1, 0.1, True),
    # The rare start state has a large loss.
    (2, 0, 1.0, 2, -8.0, True),
    (2, 1, 0.5, 2, -20.0, True),
    (2, 1, 0.5, 0, 0.0, False),
]
MODEL = sa_rl.FiniteMDP.from_outcomes(
    *map(np.array, zip(*OUTCOMES, strict=True)), start=[0.995, 0, 0.005]
)
ENV, OPTIMUM = hide_model(MODEL, 100), sa_rl.solve(MODEL, GAMMA).start_value


@cache
def evaluate_actions(actions):
    return sa_rl.evaluate(MODEL, np.array(actions), GAMMA).start_value


def run_until_certified(seed, delta):
    """Return the step at which a run stops, and whether any of its certificates was false."""
    ranges = {"reward_range": (-20, 20), "value_range": (-20, 21)}
    behavior = np.full((3, 2), 0.5)
    agent = QLearning(ENV, gamma=GAMMA, behavior=behavior, stepsize=0.01, seed=seed, **ranges)
    has_failed = False
    for step_count in CHECKED_STEPS:
        certificate = agent.learn(step_count - agent.num_timesteps, log_at=[]).certify_policy(delta)
        value = evaluate_actions(tuple(certificate.policy))
        has_failed |= (
            value < certificate.value_lower_bound
            or certificate.optimal_value_upper_bound < OPTIMUM
            or OPTIMUM - value > certificate.suboptimality_bound + 1e-12
        )
        if certificate.suboptimality_bound <= THRESHOLD:
            break
    return step_count, has_failed


if __name__ == "__main__":
    failure_probability, results = float(sys.argv[1]) if len(sys.argv) > 1 else 0.05, []
    for run in range(RUN_COUNT):
        results.append(run_until_certified(run, failure_probability))
        if len(results) % 50 == 0:
            stops, failures = np.transpose(results)
            print(
                f"{len(results)} runs stopped after {stops.min():,} to {stops.max():,} steps, and "
                f"{failures.sum()} had a false certificate at delta={failure_probability}",
                flush=True,
            )
