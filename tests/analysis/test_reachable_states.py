"""On random small MDPs, errors, bounds and certificates agree with a dense reference solution."""

from dataclasses import dataclass

import numpy as np
import pytest

import sa_rl
from sa_rl.agents import NStepTD, QLearning
from sa_rl.sa.operator import NotApplicable

STATE_COUNT, ACTION_COUNT, GAMMA, DELTA = 6, 2, 0.5, 1e-4
RUN_COUNT, STEP_COUNT = 8, 100_000
SEEDS = range(24)


@dataclass
class Problem:
    """Dense arrays, indexed by (state, action, next state)."""

    transitions: np.ndarray
    rewards: np.ndarray
    terminates: np.ndarray
    start: np.ndarray
    time_limit: int | None
    behavior: np.ndarray

    @property
    def legal(self):
        return self.transitions.any(axis=2)

    @property
    def continuation(self):
        return self.transitions * ~self.terminates

    def build_model(self):
        index = state, action, next_state = np.nonzero(self.transitions)
        return sa_rl.FiniteMDP.from_outcomes(
            state,
            action,
            self.transitions[index],
            next_state,
            self.rewards[index],
            self.terminates[index],
            n_states=STATE_COUNT,
            n_actions=ACTION_COUNT,
            start=self.start,
            time_limit=self.time_limit,
        )

    def find_reachable(self, allowed, step_count=STATE_COUNT):
        """Return the states acted in within `step_count` steps, by the `allowed` pairs."""
        edges = (self.continuation * allowed[:, :, None]).any(axis=1)
        states = self.start > 0
        for _ in range(step_count - 1):
            states = states | edges[states].any(axis=0)
        return states

    def solve_values(self, is_control):
        """Return Q* in control, and otherwise the behavior's V."""
        values = np.zeros(STATE_COUNT)
        for _ in range(100):
            q = (self.transitions * self.rewards).sum(axis=2) + GAMMA * self.continuation @ values
            best = np.where(self.legal, q, -np.inf).max(axis=1)
            values = best if is_control else (self.behavior * q).sum(axis=1)
            values[~self.legal.any(axis=1)] = 0.0
        return q if is_control else values


def draw_problem(seed):
    """Edges mostly lead to higher indices, which makes states transient or unreachable."""
    rng, shape = np.random.default_rng(seed), (STATE_COUNT, ACTION_COUNT, STATE_COUNT)
    transitions, terminates = np.zeros(shape), np.zeros(shape, dtype=bool)
    for state, action in np.ndindex(shape[:2]):
        weights = np.where(np.arange(STATE_COUNT) >= state, 1.0, 0.15)
        successors = rng.choice(STATE_COUNT, 2, replace=False, p=weights / weights.sum())
        transitions[state, action, successors] = 0.4, 0.6
    for state in rng.choice(range(2, STATE_COUNT), rng.integers(3), replace=False):
        transitions[state] = np.eye(STATE_COUNT)[state]  # Absorbing.
    if rng.random() < 0.5:
        terminal_state = rng.integers(2, STATE_COUNT)
        transitions[terminal_state], terminates[:, :, terminal_state] = 0.0, True
    transitions[rng.choice(STATE_COUNT, 2, replace=False), rng.integers(ACTION_COUNT)] = 0.0
    behavior = transitions.any(axis=2) * rng.uniform(0.5, 1, shape[:2])
    if rng.random() < 0.4 and behavior[0].all():
        behavior[0, 1] = 0.0  # A legal action that is never tried.
    behavior /= np.maximum(behavior.sum(axis=1, keepdims=True), 1e-300)
    start = np.eye(STATE_COUNT)[: rng.integers(1, 3)].mean(axis=0)
    time_limit = [None, None, None, 2, 12][rng.integers(5)]
    return Problem(transitions, rng.uniform(-1, 2, shape), terminates, start, time_limit, behavior)


def test_drawn_problems_include_every_structure():
    structures = set()
    for problem in map(draw_problem, SEEDS):
        acting, reachable = problem.legal.any(axis=1), problem.find_reachable(problem.legal)
        sampled = problem.find_reachable(problem.legal, problem.time_limit or STATE_COUNT)
        absorbing = problem.continuation.sum(axis=1).diagonal() == problem.legal.sum(axis=1)
        absorbing_count = (absorbing & reachable).sum() * (problem.time_limit is None)
        flags = {
            "terminal": not acting.all(),
            "unreachable": (acting & ~reachable).any(),
            "transient": absorbing_count > 0,
            "two absorbing classes": absorbing_count > 1,
            "beyond the time limit": (reachable & ~sampled).any(),
            "untried action": (problem.legal & (problem.behavior == 0)).any(),
        }
        structures |= {name for name, is_present in flags.items() if is_present}
    assert structures == flags.keys()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("is_control", [True, False], ids=["control", "prediction"])
def test_errors_bounds_and_certificate_cover_every_reachable_state(seed, is_control):
    problem = draw_problem(seed)
    model, taken = problem.build_model(), problem.behavior > 0
    options = {"gamma": GAMMA, "n_runs": RUN_COUNT, "seed": seed, "initial": 3.0}
    learned = problem.find_reachable(taken, problem.time_limit or STATE_COUNT)
    if is_control:
        agent = QLearning(model, behavior=problem.behavior, **options)
        required = problem.find_reachable(problem.legal)[:, None] & problem.legal
        learned = learned[:, None] & taken
    else:  # The drift bounds need a global stepsize, and the tail bound independent samples.
        options |= {"stepsize": sa_rl.Polynomial(200, 4000, 1), "sampling": "iid"}
        agent = NStepTD(model, policy=problem.behavior, **options)
        required = problem.find_reachable(taken)
    agent.learn(STEP_COUNT, log_at=[])

    exact = problem.solve_values(is_control)[required]
    expected_errors = np.abs(agent.all_values[:, required] - exact).max(axis=1)
    for target in "fixed_point", "true":
        np.testing.assert_allclose(agent.errors(to=target), expected_errors, atol=1e-9)

    bounds = agent.bounds(delta=DELTA)
    if (required & ~learned).any():
        assert not any(bound.applies for bound in bounds.values())
        assert "never visited" in bounds["visit"].reason
        with pytest.raises(NotApplicable, match="never visited"):
            agent.forecast()
        plan = sa_rl.plan(agent, 0.1)
        assert plan.forecast.steps == plan.guaranteed.steps == np.inf
    else:
        applicable = {kind for kind, bound in bounds.items() if bound.applies}
        assert applicable >= ({"visit"} if is_control else {"lyapunov", "tail"})
        assert expected_errors.max() < 0.5
        assert expected_errors.max() <= min(bounds["visit"].value, bounds["tail"].value)
        assert np.sqrt(np.mean(expected_errors**2)) <= bounds["lyapunov"].value

    certificate = agent.certify(DELTA)
    assert expected_errors[0] <= certificate.error + 1e-9
    assert (certificate.lower[required] <= exact + 1e-9).all()
    assert (exact <= certificate.upper[required] + 1e-9).all()
