"""Each bound and the certificate hold over 1,000 runs on adversarial problems."""

import numpy as np
import pytest

import sa_rl
from sa_rl.agents import NStepTD, QLearning
from sa_rl.bounds.mean_square import lyapunov_suggestion
from sa_rl.bounds.tail import suggest_tail_stepsize

RUN_COUNT, DELTA, GAMMA = 1000, 0.2, 0.5


def build_model(outcomes):
    """Build a model from rows of (state, action, probability, next state, reward)."""
    state, action, probability, successor, reward = map(np.array, zip(*outcomes, strict=True))
    ended = np.zeros(len(state), dtype=bool)
    return sa_rl.FiniteMDP.from_outcomes(state, action, probability, successor, reward, ended)


def build_two_state_model(switch, rewards):
    """`rewards(state, action)` lists (probability, reward); `switch` is P(other state)."""
    return build_model(
        (state, action, probability * move, successor, float(reward))
        for state in range(2)
        for action in range(2)
        for probability, reward in rewards(state, action)
        for move, successor in [(switch, 1 - state), (1 - switch, state)]
        if move
    )


PROBLEMS = {
    "periodic": lambda: build_two_state_model(
        1.0, lambda s, a: [(0.3 + 0.4 * a, s + 1), (0.7 - 0.4 * a, 0)]
    ),
    "slowly mixing": lambda: build_two_state_model(0.02, lambda s, a: [(0.5, s + a), (0.5, -s)]),
    "rare large reward": lambda: build_two_state_model(
        0.5, lambda s, a: [(0.01, 50 * a), (0.99, s)]
    ),
    "tied actions": lambda: build_two_state_model(0.3, lambda s, a: [(0.5, 1), (0.5, 0)]),
}


@pytest.fixture(params=PROBLEMS, scope="module")
def mdp(request):
    return PROBLEMS[request.param]()


@pytest.mark.parametrize(
    ("agent_class", "keywords"),
    [(QLearning, {}), (QLearning, {"stepsize": 0.005}), (NStepTD, {"n": 3})],
    ids=["default", "constant", "3-step"],
)
def test_visit_bound_holds_with_its_stated_probability(mdp, agent_class, keywords):
    agent = agent_class(mdp, gamma=GAMMA, n_runs=RUN_COUNT, seed=0, **keywords)
    for steps in (300, 3000, 20_000):
        bound = agent.learn(steps, log_at=[]).bounds(delta=DELTA)["visit"]
        assert np.mean(agent.errors() > bound.value) <= DELTA
    # A constant stepsize has a noise floor, which may exceed the initial error.
    min_reward, max_reward = mdp.reward_range
    assert bound.value < (max_reward - min_reward) / (1 - GAMMA)
    assert bound.informative or "stepsize" in keywords


@pytest.mark.parametrize("bound_name", ["lyapunov", "tail"])
def test_drift_bounds_hold_with_the_suggested_stepsize(mdp, bound_name):
    sampling = "iid" if bound_name == "tail" else "trajectory"
    agent = NStepTD(mdp, gamma=GAMMA, sampling=sampling, initial=40, n_runs=RUN_COUNT, seed=0)
    if bound_name == "tail":
        suggestion = suggest_tail_stepsize(agent.operator, 8.0, DELTA, agent.start)
    else:
        suggestion = lyapunov_suggestion(agent.operator, 8.0, agent.start)
    assert suggestion.steps < 200_000
    agent = agent.variant(stepsize=suggestion.stepsize)
    for _ in range(2):
        bound = agent.learn(int(suggestion.steps), log_at=[]).bounds(delta=DELTA)[bound_name]
        assert bound.applies and bound.value <= 8
        if bound_name == "tail":
            assert np.mean(agent.errors() > bound.value) <= DELTA
        else:
            assert np.sqrt(np.mean(agent.errors() ** 2)) <= bound.value


def test_certificate_holds_under_adversarial_stopping(mdp):
    """Each run is certified at the checkpoint at which its scaled error is largest."""
    keywords = {
        "behavior": sa_rl.EpsilonGreedy(0.3),
        "n_runs": RUN_COUNT,
        "certified_runs": RUN_COUNT,
    }
    agent, exact = QLearning(mdp, gamma=GAMMA, seed=0, **keywords), sa_rl.solve(mdp, GAMMA).q
    pilot_agent, times = agent.variant(certified_runs=0), 12
    scaled = [
        np.abs(pilot_agent.learn(400, log_at=[]).all_values - exact).max(axis=(1, 2))
        * np.sqrt(k + 1)
        for k in range(times)
    ]
    failure_count, informative = 0, 0
    for time in range(times):
        agent.learn(400, log_at=[])
        for run in np.flatnonzero(np.argmax(scaled, axis=0) == time):
            certificate = agent.certify(DELTA, run=int(run))
            failure_count += not ((certificate.lower <= exact) & (exact <= certificate.upper)).all()
            informative += certificate.informative
    assert failure_count <= DELTA * RUN_COUNT and informative > 0.9 * RUN_COUNT


@pytest.mark.parametrize("sampling", ["synchronous", "trajectory"])
def test_visit_bound_is_nearly_tight_without_noise(sampling):
    """On a cycle the initial error circulates, so an off-by-one would violate the bound."""
    cycle = build_model((state, 0, 1.0, (state + 1) % 3, 1.0) for state in range(3))
    agent = QLearning(cycle, gamma=0.9, sampling=sampling, stepsize=1e-4, seed=0)
    for _ in range(6):
        error = agent.learn(200_000, log_at=[]).errors()[0]
        assert error <= agent.bounds()["visit"].value <= 2.5 * error
