"""The operator of federated agents is the mean of their operators."""

import numpy as np
import pytest

import sa_rl
from sa_rl.agents import QLearning, Retrace
from sa_rl.bounds.mean_square import compute_mean_square_bound, lyapunov_suggestion
from sa_rl.envs import garnet
from sa_rl.mdp.chain import SamplingChain
from sa_rl.operators.control import build_control_operator
from sa_rl.operators.federated import build_federated_operator
from sa_rl.operators.windows import pair_window_operator
from sa_rl.sa.operator import NotApplicable

MDP, GAMMA = garnet(4, 2, 4, seed=0), 0.5
UNIFORM, LEFT, RIGHT = (np.tile(row, (4, 1)) for row in ([0.5, 0.5], [1.0, 0.0], [0.0, 1.0]))
SKEWED_BEHAVIORS = [0.8 * LEFT + 0.2 * RIGHT, 0.3 * LEFT + 0.7 * RIGHT]
FEATURES = np.random.default_rng(0).normal(size=(8, 3))


def build_q_learning(chain):
    return build_control_operator(chain, GAMMA)


def build_q_trace(chain, features=None):
    weights = np.minimum(1.0, UNIFORM / chain.behavior)
    return pair_window_operator(
        chain, GAMMA, 2, UNIFORM, weights, chain.behavior * weights, features
    )


def build_federation(behaviors, build_operator, **settings):
    chains = [SamplingChain(MDP, behavior) for behavior in behaviors]
    return build_federated_operator(chains, build_operator, 10, **settings)


@pytest.mark.parametrize(
    "build_operator",
    [
        build_q_learning,
        lambda chain: build_control_operator(chain, GAMMA, FEATURES),
        build_q_trace,
        lambda chain: build_q_trace(chain, FEATURES),
    ],
    ids=["q", "linear q", "q-trace", "linear q-trace"],
)
def test_the_mean_and_root_are_those_of_the_agents_average(build_operator):
    behaviors = [*SKEWED_BEHAVIORS, SKEWED_BEHAVIORS[0]]
    operator, agents = (
        build_federation(behaviors, build_operator),
        [build_operator(SamplingChain(MDP, b)) for b in behaviors],
    )
    x = np.vstack([operator.root, np.random.default_rng(0).normal(size=(3, operator.dimension))])
    expected = np.mean([agent.mean(x) for agent in agents], axis=0)
    assert operator.mean(x) == pytest.approx(expected, abs=1e-12)
    assert expected[0] == pytest.approx(0, abs=1e-12)
    assert operator.fixed_point.ravel() == pytest.approx(operator.compute_readout(operator.root))


def test_only_the_joint_coverage_must_be_full():
    with pytest.raises(NotApplicable, match="never visited"):
        _ = build_federation([LEFT, LEFT], build_q_learning).drifts
    operator = build_federation([LEFT, RIGHT], build_q_learning)
    assert operator.fixed_point == pytest.approx(sa_rl.solve(MDP, GAMMA).q)
    frequencies = sum(SamplingChain(MDP, b).pair_frequencies for b in (LEFT, RIGHT)) / 2
    assert operator.drifts[0].rate == pytest.approx(frequencies.min() * (1 - GAMMA))


def test_identical_agents_divide_the_noise_covariance():
    single_operator, joint_operator = (
        build_federation([UNIFORM], build_q_learning),
        build_federation([UNIFORM] * 4, build_q_learning),
    )
    assert single_operator.federation is None
    assert joint_operator.noise_covariance == pytest.approx(single_operator.noise_covariance / 4)


def test_importance_averaging_gets_no_bound():
    operator = build_federation([LEFT, RIGHT], build_q_learning, averaging="importance")
    assert (
        'averaging="equal"'
        in compute_mean_square_bound(operator, 0.01, 100, None, np.zeros(8)).reason
    )


@pytest.mark.parametrize(
    ("create_agent", "behaviors", "target"),
    [
        (lambda **kw: QLearning(MDP, gamma=GAMMA, **kw), [LEFT, RIGHT], None),
        (lambda **kw: Retrace(MDP, gamma=GAMMA, n=2, policy=UNIFORM, **kw), SKEWED_BEHAVIORS, 0.3),
    ],
    ids=["q-learning", "retrace"],
)
def test_error_is_below_the_bound_and_near_the_forecast(create_agent, behaviors, target):
    def create_federation(stepsize):
        agent = create_agent(stepsize=stepsize, n_runs=32, seed=0)
        return sa_rl.Federated(agent, behaviors=behaviors, sync_every=5)

    stepsize, steps = sa_rl.Polynomial(60, 6000), 300_000
    if target:
        stepsize, steps = lyapunov_suggestion(create_federation(0.1).operator, target, np.zeros(8))
    agent = create_federation(stepsize).learn(int(steps))
    error = np.sqrt(np.mean(agent.errors() ** 2))
    bound = agent.bounds(steps)["lyapunov"]
    assert bound.applies
    assert error <= bound.value <= (target or np.inf)
    assert agent.forecast(steps) == pytest.approx(error, rel=0.25)
