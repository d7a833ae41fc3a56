"""Each update on fixed transitions, compared with rlax, a Python loop or a known value."""

from types import SimpleNamespace

import numpy as np
import pytest
from toy_envs import draw_random_policy

import sa_rl
from sa_rl import Transitions, agents
from sa_rl.agents.algorithms.off_policy import compute_coefficient

GAMMA, ALPHA = 0.9, 0.25


@pytest.fixture(scope="module")
def rlax():
    """Return the reference functions in double precision, or skip if rlax is not installed."""
    library, jax = pytest.importorskip("rlax"), pytest.importorskip("jax")
    jax.config.update("jax_enable_x64", True)
    names = ("general_off_policy_returns_from_q_and_v", "discounted_returns", "lambda_returns")
    names += ("vtrace", "q_learning", "sarsa", "expected_sarsa")
    return SimpleNamespace(**{name: jax.jit(getattr(library, name)) for name in names})


def draw_episodes(seed, n_states, length=60, distinct=False):
    """Return random steps with terminations and truncations. With `distinct`, no state repeats."""
    rng = np.random.default_rng(seed)
    path = (
        rng.permutation(n_states)[: 2 * length]
        if distinct
        else rng.integers(n_states, size=2 * length)
    )
    terminated, truncated = rng.random((2, length)) < 0.1
    truncated[-1] = True
    indices = np.arange(length) + np.append(0, np.cumsum(terminated | truncated)[:-1])
    actions, rewards = rng.integers(4, size=length), rng.normal(size=length)
    for state in range(0 if distinct else n_states):  # Include every action in the dataset.
        first_rows = np.flatnonzero(path[indices] == state)[:4]
        actions[first_rows] = np.arange(len(first_rows))
    return Transitions(path[indices], actions, rewards, path[indices + 1], terminated, truncated)


def list_windows(dataset, n):
    ends = np.flatnonzero(dataset.terminated | dataset.truncated)
    return [slice(k, min(k + n, ends[ends >= k][0] + 1)) for k in range(len(dataset))]


def train_on_dataset(agent_class, dataset, initial, n_states=6, **settings):
    mdp = sa_rl.envs.garnet(n_states, 4, 2, seed=0)
    return agent_class(mdp, gamma=GAMMA, stepsize=ALPHA, initial=initial, **settings).learn_from(
        dataset, epochs=1
    )


PI, MU = (draw_random_policy(sa_rl.envs.garnet(6, 4, 2, seed=0), seed) for seed in (1, 2))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("agent_class", "settings", "c", "weights"),
    [
        (agents.ImportanceSampling, {}, PI / MU, PI),
        (agents.QPiLambda, {"lam": 0.7}, np.full_like(PI, 0.7), PI),
        (agents.TreeBackup, {"lam": 0.7}, 0.7 * PI, PI),
        (agents.Retrace, {"lam": 0.7}, 0.7 * np.minimum(1, PI / MU), PI),
        (
            agents.QTrace,
            {"c_bar": 0.8, "rho_bar": 1.2},
            np.minimum(0.8, PI / MU),
            np.minimum(PI, 1.2 * MU),
        ),
    ],
)
def test_the_off_policy_family_agrees_with_rlax(rlax, agent_class, settings, c, weights, seed):
    dataset, q = draw_episodes(seed, 6), np.random.default_rng(seed).normal(size=(6, 4))
    agent = train_on_dataset(agent_class, dataset, q, n=4, policy=PI, behavior=MU, **settings)
    for rows in list_windows(dataset, 4):
        pairs, next_states = (
            (dataset.states[rows], dataset.actions[rows]),
            dataset.next_states[rows],
        )
        target = rlax.general_off_policy_returns_from_q_and_v(
            q[pairs][1:],
            (weights * q).sum(axis=1)[next_states],
            dataset.rewards[rows],
            GAMMA * ~dataset.terminated[rows],
            c[pairs][1:],
        )[0]
        q[pairs[0][0], pairs[1][0]] += ALPHA * (float(target) - q[pairs][0])
    np.testing.assert_allclose(agent.values, q, atol=1e-12)


@pytest.mark.parametrize("seed", range(2))
def test_n_step_td_and_v_trace_agree_with_rlax(rlax, seed):
    dataset, v = draw_episodes(seed, 6), np.random.default_rng(seed).normal(size=6)
    u = v.copy()
    on_policy = train_on_dataset(agents.NStepTD, dataset, v, n=4)
    off_policy = train_on_dataset(
        agents.VTrace, dataset, u, n=4, policy=PI, behavior=MU, rho_bar=1.5
    )
    for rows in list_windows(dataset, 4):
        states, next_states, rewards = (
            dataset.states[rows],
            dataset.next_states[rows],
            dataset.rewards[rows],
        )
        discounts, ratios = (
            GAMMA * ~dataset.terminated[rows],
            (PI / MU)[states, dataset.actions[rows]],
        )
        target = rlax.discounted_returns(rewards, discounts, v[next_states])[0]
        v[states[0]] += ALPHA * (float(target) - v[states[0]])
        errors = rlax.vtrace(u[states], u[next_states], rewards, discounts, ratios, 1.0, 1.5)
        u[states[0]] += ALPHA * float(errors[0])
    np.testing.assert_allclose(on_policy.values, v, atol=1e-12)
    np.testing.assert_allclose(off_policy.values, u, atol=1e-12)


def test_td_lambda_gives_rlax_lambda_returns_where_no_state_repeats(rlax):
    dataset, v = draw_episodes(0, 300, distinct=True), np.random.default_rng(0).normal(size=300)
    agent, expected = train_on_dataset(agents.TDLambda, dataset, v, n_states=300, lam=0.8), v.copy()
    for rows in np.split(
        np.arange(60), np.flatnonzero(dataset.terminated | dataset.truncated)[:-1] + 1
    ):
        discounts, states = GAMMA * ~dataset.terminated[rows], dataset.states[rows]
        targets = rlax.lambda_returns(
            dataset.rewards[rows], discounts, v[dataset.next_states[rows]], 0.8
        )
        expected[states] += ALPHA * (np.array(targets) - v[states])
    np.testing.assert_allclose(agent.values, expected, atol=1e-10)


@pytest.mark.parametrize("lam", [0.0, 0.6, 1.0])
@pytest.mark.parametrize("feature_type", ["table", "dense", "sparse"])
def test_lazy_trace_and_polyak_average_match_a_python_loop(feature_type, lam):
    rng, n_states = np.random.default_rng(3), 300 if feature_type == "table" else 6
    features = {
        "table": np.eye(300),
        "dense": rng.normal(size=(6, 3)) / 4,
        "sparse": rng.normal(size=(6, 300)) * (rng.random((6, 300)) < 0.02) / 4,
    }[feature_type]
    states = rng.integers(6, size=2001)
    terminated = rng.random(2000) < 0.004
    dataset = Transitions(
        states[:-1], np.zeros(2000, int), rng.normal(size=2000), states[1:], terminated
    )
    agent_features = None if feature_type == "table" else features
    agent = train_on_dataset(
        agents.TDLambda, dataset, 0, n_states, lam=lam, features=agent_features, polyak=True
    )
    w, trace, total = np.zeros((3, features.shape[1]))
    for state, reward, next_states, is_terminal in zip(
        states, dataset.rewards, states[1:], terminated, strict=False
    ):
        error = reward + GAMMA * (not is_terminal) * features[next_states] @ w - features[state] @ w
        trace += features[state]
        w += ALPHA * error * trace
        trace *= GAMMA * lam * (not is_terminal)
        total += w
    np.testing.assert_allclose(agent.weights, total / 2000, atol=1e-8)


def test_one_step_control_agrees_with_rlax(rlax):
    dataset, initial_q = draw_episodes(5, 6), np.random.default_rng(5).normal(size=(6, 4))
    q, sarsa_q, expected_q = initial_q.copy(), initial_q.copy(), initial_q.copy()
    for k in range(len(dataset)):
        s, a, r, t = (
            dataset.states[k],
            dataset.actions[k],
            dataset.rewards[k],
            dataset.next_states[k],
        )
        discount = GAMMA * (not dataset.terminated[k])
        q[s, a] += ALPHA * rlax.q_learning(q[s], a, r, discount, q[t])
        probabilities = 0.1 / 4 + 0.9 * np.eye(4)[expected_q[t].argmax()]
        expected_q[s, a] += ALPHA * rlax.expected_sarsa(
            expected_q[s], a, r, discount, expected_q[t], probabilities
        )
        if dataset.terminated[k] or dataset.truncated[k]:
            sarsa_q[s, a] += ALPHA * rlax.expected_sarsa(
                sarsa_q[s], a, r, discount, sarsa_q[t], PI[t]
            )
        else:
            sarsa_q[s, a] += ALPHA * rlax.sarsa(
                sarsa_q[s], a, r, discount, sarsa_q[t], dataset.actions[k + 1]
            )
    np.testing.assert_allclose(
        train_on_dataset(agents.QLearning, dataset, initial_q).values, q, atol=1e-12
    )
    np.testing.assert_allclose(
        train_on_dataset(agents.ExpectedSARSA, dataset, initial_q).values, expected_q, atol=1e-12
    )
    np.testing.assert_allclose(
        train_on_dataset(agents.SARSA, dataset, initial_q, policy=PI).values, sarsa_q, atol=1e-12
    )


@pytest.mark.parametrize("agent_class", [agents.GTD2, agents.TDC])
def test_gradient_td_equals_its_equations(agent_class):
    dataset, features = draw_episodes(7, 6), np.random.default_rng(7).normal(size=(6, 3)) / 3
    agent = train_on_dataset(
        agent_class, dataset, 0, policy=PI, behavior=MU, features=features, stepsize_ratio=2
    )
    w, u = np.zeros((2, 3))
    for k in range(len(dataset)):
        phi, next_phi = (
            features[dataset.states[k]],
            features[dataset.next_states[k]] * (not dataset.terminated[k]),
        )
        rho = (PI / MU)[dataset.states[k], dataset.actions[k]]
        error = dataset.rewards[k] + GAMMA * next_phi @ w - phi @ w
        coefficient = error if agent_class is agents.TDC else phi @ u
        w += ALPHA * rho * (coefficient * phi - GAMMA * next_phi * (phi @ u))
        u += 2 * ALPHA * (rho * error - phi @ u) * phi
    np.testing.assert_allclose(agent.weights, w, atol=1e-12)


@pytest.mark.parametrize("probability", [0.05, 0.9])
def test_a_one_step_target_ignores_the_ratio_and_bootstraps_once(probability):
    dataset = Transitions([0], [0], [1.0], [1], [False], behavior_probabilities=[probability])
    q = np.zeros((6, 4))
    q[1] = 2
    assert train_on_dataset(agents.Retrace, dataset, q, policy=PI).values[0, 0] == pytest.approx(
        ALPHA * 2.8
    )
    on_policy = Transitions([0], [0], [0.0], [1], [False])
    agent = train_on_dataset(agents.VTrace, on_policy, np.eye(6)[1], policy=PI, behavior=PI)
    assert agent.values[0] == pytest.approx(ALPHA * 0.9)


@pytest.mark.parametrize(
    ("agent_class", "settings", "expected"),
    [
        (agents.Retrace, {"lam": 0.9}, 0.9),
        (agents.ImportanceSampling, {}, 2),
        (agents.TreeBackup, {"lam": 0.9}, 0.72),
        (agents.QPiLambda, {"lam": 0.9}, 0.9),
    ],
)
def test_trace_coefficients_match_their_formulas(agent_class, settings, expected):
    assert compute_coefficient(
        agent_class.algorithm_type(**settings).trace_form, 0.8, 0.4
    ) == pytest.approx(expected)


def test_importance_ratios_require_the_behavior_of_a_dataset():
    with pytest.raises(ValueError, match="Pass the policy that generated the dataset"):
        train_on_dataset(agents.Retrace, draw_episodes(0, 6), 0, policy=PI)


def test_dataset_action_outside_the_policy_raises_value_error():
    with pytest.raises(ValueError, match="never takes"):
        train_on_dataset(agents.NStepTD, draw_episodes(0, 6), 0, policy=np.zeros(6, int))


def test_dataset_gives_a_certificate_but_no_a_priori_bound():
    mdp, rng = sa_rl.envs.garnet(6, 4, 1, seed=0), np.random.default_rng(0)
    pairs = rng.integers(24, size=50_000)
    columns = mdp.reward[pairs], mdp.next_state[pairs], np.zeros(len(pairs), bool)
    agent = agents.QLearning(mdp, gamma=GAMMA).learn_from(Transitions(*divmod(pairs, 4), *columns))
    certificate, exact = agent.certify(), sa_rl.solve(mdp, GAMMA).q
    assert agent.source == "log"
    assert np.all((certificate.lower <= exact) & (exact <= certificate.upper))
    assert certificate.error < 1
    assert "recorded data" in agent.bounds()["visit"].reason


def test_interrupted_dataset_is_counted_once():
    dataset, order = draw_episodes(0, 6, length=500), np.random.default_rng(0).permutation(300)
    columns = (
        dataset.states,
        dataset.actions,
        dataset.rewards,
        dataset.next_states,
        dataset.terminated,
    )
    prefix, shuffled = (Transitions(*(x[rows] for x in columns)) for rows in (slice(300), order))
    agent = agents.QLearning(sa_rl.envs.SpacesOnly(6, 4), gamma=GAMMA, reward_range=(-5, 5))
    reference = agent.variant().learn_from(dataset).certify()
    assert agent.learn_from(prefix, lambda agent: False, log_at=[100]).num_timesteps == 100
    certificate = agent.learn_from(shuffled).learn_from(dataset).certify()
    assert certificate.samples == 500
    assert certificate.upper == pytest.approx(reference.upper)
