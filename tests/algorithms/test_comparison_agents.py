"""SARSA(λ), Q(λ), Monte Carlo, LSTD, emphatic TD and Zap, against independent computations."""

from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import pytest

import sa_rl
from sa_rl.agents import (
    LSTD,
    Agent,
    Algorithm,
    EmphaticTD,
    MonteCarlo,
    OffPolicyTD,
    QLambda,
    Rule,
    SARSALambda,
    ZapQLearning,
)
from sa_rl.agents.algorithms.q_learning import update_q_learning
from sa_rl.engine.update.estimate import compute_reported_weights
from sa_rl.engine.update.step import Step

GAMMA, ALPHA, LAM, STATE_COUNT = 0.9, 0.05, 0.8, 6
RNG = np.random.default_rng(0)
GARNET = sa_rl.envs.garnet(STATE_COUNT, 4, 3, seed=0)
MDP = replace(GARNET, terminated=RNG.random(len(GARNET.reward)) < 0.15, time_limit=7)
POLICY = RNG.dirichlet(np.full(4, 3.0), STATE_COUNT)
P = MDP.continuation.toarray().reshape(STATE_COUNT, 4, STATE_COUNT)
R = MDP.mean_reward.reshape(STATE_COUNT, 4)


def iterate_values(compute_state_values, transitions=P, rewards=R):
    q = np.zeros(R.shape)
    for _ in range(400):
        q = rewards + GAMMA * transitions @ compute_state_values(q)
    return q


def average_over_policy(q):
    return (POLICY * q).sum(axis=1)


Q_STAR = iterate_values(lambda q: q.max(axis=1))
Q_SOFT = iterate_values(lambda q: 0.7 * q.max(axis=1) + 0.3 * q.mean(axis=1))
V_POLICY = average_over_policy(iterate_values(average_over_policy))
EXPLORING = {"behavior": sa_rl.EpsilonGreedy(0.3)}


@pytest.mark.parametrize(
    ("agent_class", "settings", "expected"),
    [
        (SARSALambda, EXPLORING, Q_SOFT),
        (MonteCarlo, EXPLORING, Q_SOFT),
        (QLambda, {}, Q_STAR),
        (ZapQLearning, {}, Q_STAR),
        (LSTD, {"policy": POLICY}, V_POLICY),
        (EmphaticTD, {"policy": POLICY}, V_POLICY),
    ],
)
def test_agent_converges_and_resumes_bitwise(agent_class, settings, expected, tmp_path):
    agent = agent_class(MDP, gamma=GAMMA, seed=0, **settings).learn(1234)
    agent.save(tmp_path / "agent")
    loaded = Agent.load(tmp_path / "agent").learn(2_000_000 - 1234)
    uninterrupted = agent.variant().learn(2_000_000)
    np.testing.assert_array_equal(loaded.values, uninterrupted.values)
    error = np.abs(loaded.values - expected).max()
    assert error < 0.02 * np.abs(expected).max()
    assert loaded.errors()[0] == pytest.approx(error)


@pytest.mark.parametrize("agent_class", [LSTD, ZapQLearning])
def test_error_is_near_that_of_the_plug_in_estimate(agent_class):
    agent = agent_class(MDP, gamma=GAMMA, seed=0, n_runs=8, certified_runs=8).learn(50_000)
    plug_in_errors = []
    for run in range(8):
        model, counts = agent.run_state.counts.build_empirical_model(run), agent.run_state.counts
        if agent_class is LSTD:
            rows = counts.get_counts(run).to_arrays()
            frequencies = np.bincount(rows["pairs"], rows["counts"]).reshape(R.shape)
            policy = frequencies / frequencies.sum(axis=1, keepdims=True)
            values = sa_rl.evaluate(model, policy, GAMMA).v
        else:
            values = sa_rl.solve(model, GAMMA).q
        plug_in_errors.append(np.abs(values - agent.operator.fixed_point).max())
    assert np.linalg.norm(agent.errors()) < 1.5 * np.linalg.norm(plug_in_errors)


def draw_episodes(count=30):
    rng, episodes = np.random.default_rng(1), []
    for _ in range(count):
        states, is_terminated = (
            rng.integers(STATE_COUNT, size=rng.integers(2, 9)),
            rng.random() < 0.5,
        )
        episode = []
        for index, state in enumerate(states[:-1].tolist()):
            pair, last = 4 * state + int(rng.integers(4)), index == len(states) - 2
            outcome = rng.normal(), int(states[index + 1]), last and is_terminated, last
            episode.append(Step(state, pair, *outcome, 0.25, True, np.uint64(0)))
        episodes.append(episode)
    return episodes


def replay_in_python(agent):
    """Apply the agent's kernel to the episodes without compiling it, and return its learner."""
    learners = agent.run_state.learners
    learner = learners.get_learner(0, 0)
    for episode in draw_episodes():
        for step in episode:
            learners.update(learner.params, learner.estimate, learner.memory, step)
    return learner


@pytest.mark.parametrize("agent_class", [SARSALambda, QLambda, MonteCarlo])
def test_update_matches_the_textbook_algorithm(agent_class):
    initial = np.random.default_rng(2).normal(size=R.shape)
    agent, q = agent_class(MDP, gamma=GAMMA, stepsize=ALPHA, initial=initial), initial.flatten()
    for episode in draw_episodes():
        trace = np.zeros(q.size)
        for step, following in zip(episode, [*episode[1:], None], strict=True):
            row = q.reshape(R.shape)[step.next_state] * (not step.terminated)
            target, decay = 0.9 * row.max() + 0.1 * row.mean(), GAMMA * LAM
            if agent_class is MonteCarlo:
                continue
            if agent_class is QLambda:
                target, decay = (
                    row.max(),
                    decay * (bool(following) and q[following.pair] == row.max()),
                )
            elif following:
                target = q[following.pair]
            trace[step.pair] += 1
            q += ALPHA * (step.reward + GAMMA * target - q[step.pair]) * trace
            trace *= decay
        for step in reversed(episode if agent_class is MonteCarlo else []):
            target = step.reward + GAMMA * target
            q[step.pair] += ALPHA * (target - q[step.pair])
    np.testing.assert_allclose(compute_reported_weights(replay_in_python(agent).estimate), q)


@pytest.mark.parametrize("density", [1.0, 0.1])
def test_lstd_solves_the_sample_equations(density):
    rng = np.random.default_rng(3)
    features = rng.normal(size=(STATE_COUNT, 3))
    if density < 1:
        features = np.eye(STATE_COUNT, 60)[:, rng.permutation(60)] + np.eye(STATE_COUNT, 60, 20)
    agent, steps = LSTD(MDP, gamma=GAMMA, features=features), [*chain(*draw_episodes())]
    replay_in_python(agent)
    phi = features[[step.state for step in steps]]
    next_phi = np.array([features[step.next_state] * (not step.terminated) for step in steps])
    rewards = [step.reward for step in steps]
    weights = np.linalg.lstsq(phi.T @ (phi - GAMMA * next_phi), phi.T @ rewards)[0]
    np.testing.assert_allclose(agent.values, features @ weights, atol=1e-6)


def test_lstd_replaces_an_earlier_dataset():
    agent = LSTD(MDP, gamma=0.5)
    for reward in 1.0, 3.0:
        agent.learn_from(sa_rl.Transitions([0], [0], [reward], [0], [False]))
        assert agent.values[0] == pytest.approx(2 * reward)


def test_emphatic_mean_update_converges_on_bairds_star():
    policy, behavior = sa_rl.envs.baird_policies()
    features, initial = sa_rl.envs.baird_features(), np.array([1, 1, 1, 1, 1, 1, 10, 1.0])
    settings = {"gamma": 0.99, "policy": policy, "behavior": behavior, "features": features}
    emphatic, plain = (
        each(sa_rl.envs.baird_star(), **settings).operator for each in (EmphaticTD, OffPolicyTD)
    )
    assert emphatic.stability.stable
    np.testing.assert_allclose(emphatic.emphasis, [1 / 7] * 6 + [1 / 7 + 99])
    assert np.abs(features @ emphatic.iterate(initial, 0.03, 2000)).max() < 1e-3
    assert np.abs(features @ plain.iterate(initial, 0.03, 2000)).max() > 1e3


def test_emphatic_operator_is_the_mean_of_the_samples_under_a_time_limit():
    stepsize, step_count = 1e-9, 2_000_000
    agent = EmphaticTD(
        MDP, gamma=GAMMA, policy=POLICY, seed=0, stepsize=sa_rl.PerVisit(1e6, 1e15, 1)
    )
    mean_update = agent.learn(step_count).values / (stepsize * step_count)
    np.testing.assert_allclose(mean_update, agent.operator.mean(np.zeros(STATE_COUNT)), rtol=0.02)


@dataclass(frozen=True)
class NoOperator(Algorithm):
    control = True

    def rule(self, task, estimate):
        return Rule(update_q_learning, task.gamma)


def test_algorithm_without_an_operator_has_true_errors():
    for agent in (
        Agent(MDP, NoOperator(), gamma=GAMMA, initial=Q_STAR + 0.25),
        QLambda(MDP, gamma=GAMMA, features=np.eye(R.size), initial=Q_STAR.ravel() + 0.25),
    ):
        assert agent.errors(to="true")[0] == pytest.approx(0.25)
        with pytest.raises(sa_rl.NotApplicable, match="no operator"):
            agent.errors()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LSTD(sa_rl.envs.garnet(5000, 2, 1, seed=0)), "4,096 weights, got 5,000"),
        (lambda: ZapQLearning(sa_rl.envs.garnet(2500, 2, 1, seed=0)), "4,096 weights"),
        (lambda: LSTD(sa_rl.envs.garnet(1000, 2, 1, seed=0), n_runs=2000), "Reduce n_runs"),
        (lambda: LSTD(MDP, polyak=True), "Omit polyak"),
        (lambda: ZapQLearning(MDP, stepsize=sa_rl.PerVisit(1, 1, 1)), "PerVisit"),
        (lambda: MonteCarlo(MDP, max_episode_length=10**9), "at most 10,000"),
        (lambda: QLambda(MDP, lam=2), "lam must lie"),
        (lambda: EmphaticTD(MDP, beta=-1), "beta must lie"),
    ],
)
def test_invalid_settings_raise_value_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()
