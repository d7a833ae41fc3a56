"""Only an intended terminal state ends episodes, and a policy needs no action there."""

import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Discrete

import sa_rl
from sa_rl import FiniteMDP
from sa_rl.agents import NStepTD
from sa_rl.cli import main

HEADER = "state,action,next_state,probability,reward\n"


def write_model(directory, names, final_name):
    """Write a chain through `names` to `final_name`, with reward 1 per step."""
    next_names = [*names[1:], final_name]
    rows = (f'"{name}",go,"{target}",1,1\n' for name, target in zip(names, next_names, strict=True))
    path = directory / "chain.csv"
    path.write_text(HEADER + "".join(rows))
    return path


def build_model(names, final_name, **options):
    successors = dict(zip(names, [*names[1:], final_name], strict=True))

    def list_outcomes(state, action):
        return [(1.0, successors[state], 1.0)] if state in successors else []

    return FiniteMDP.from_function(list_outcomes, [names[0]], 1, **options)


@pytest.mark.parametrize(
    ("name", "misspelling"),
    [
        ("good", "godo"),
        ("good", "god"),
        ("good", "goood"),
        ("good", "giod"),
        ("good", "GOOD"),
        ("low", "lwo"),
        ("in use", "in_use"),
        ("level 3", "levle 3"),
        ("s1", "S1"),
    ],
)
def test_misspelled_state_is_rejected_unless_confirmed(tmp_path, name, misspelling):
    names = [name, "worn"]
    path = write_model(tmp_path, names, misspelling)
    message = f"(?=.*'{name}')(?=.*'{misspelling}')"
    with pytest.raises(ValueError, match=message):
        sa_rl.load_mdp(path)
    with pytest.raises(ValueError, match=message):
        build_model(names, misspelling)
    for mdp in (
        sa_rl.load_mdp(path, terminal_states=[misspelling]),
        build_model(names, misspelling, terminal_states=misspelling),
    ):
        assert sa_rl.solve(mdp, 1).v[mdp.state_labels.index(name)] == pytest.approx(2)


@pytest.mark.parametrize("misspelling", [("godo", 2), ("good ", 1)])
def test_misspelled_component_of_a_tuple_state_is_rejected(misspelling):
    with pytest.raises(ValueError, match="nearly matches 'good'"):
        build_model([("good", 0), ("worn", 1)], misspelling)


@pytest.mark.parametrize(
    ("names", "final_name"),
    [
        (["good", "worn"], "broken"),
        (["s1", "s2"], "s10"),
        (["state_8", "state_9"], "state_10"),
        (["(0, 0)", "(0, 1)"], "(0, -1)"),
        (["level", "intro"], "level2"),
        (["room_a", "room_b"], "room_c"),
        (["stateA", "stateB"], "stateC"),
        (["A", "B"], "C"),
        (["HHT", "HTH", "THH", "HTT", "TTH"], "HHH"),
    ],
)
def test_distinct_terminal_name_needs_no_confirmation(tmp_path, names, final_name):
    from_file = sa_rl.load_mdp(write_model(tmp_path, names, final_name))
    for mdp in from_file, build_model(names, final_name):
        assert mdp.terminal.tolist() == [label == final_name for label in mdp.state_labels]


@pytest.mark.parametrize("options", [{}, {"time_limit": 5}])
def test_saved_file_needs_no_confirmation(tmp_path, options):
    path = write_model(tmp_path, ["good", "worn"], "godo")
    sa_rl.load_mdp(path, terminal_states="godo", **options).save(path)
    assert sa_rl.load_mdp(path).state_labels == ("good", "worn", "godo")


@pytest.mark.parametrize(("label", "message"), [("gone", "not a state"), ("worn", "has outcomes")])
def test_invalid_terminal_states_raise_value_error(tmp_path, label, message):
    with pytest.raises(ValueError, match=message):
        sa_rl.load_mdp(write_model(tmp_path, ["good", "worn"], "end"), terminal_states=[label])


def test_command_line_confirms_and_lists_terminal_states(tmp_path, capsys):
    path = str(write_model(tmp_path, ["good", "worn"], "godo"))
    assert main(["solve", path]) == 2
    assert main(["solve", path, "terminal_states=godo"]) == 0
    assert "Terminal states: 'godo'" in capsys.readouterr().out
    assert main(["solve", "FrozenLake-v1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["terminal_states"] == [5, 7, 11, 12, 15]


def test_action_into_an_infeasible_state_raises_value_error():
    P = np.array([[[1.0, 0.0], [0.0, 1.0]], [[0.0, 1.0], [0.0, 1.0]]])
    R = np.array([[-1, -2], [-np.inf, -np.inf]])
    message = "State 'ruin' is infeasible.*state 'solvent', action 1 leads"
    labels = {"state_labels": ["solvent", "ruin"]}
    with pytest.raises(ValueError, match=message):
        FiniteMDP.from_arrays(P, R, "sas", **labels)
    with pytest.raises(ValueError, match=message):
        FiniteMDP.from_arrays(P[0], R[0], s_indices=[0, 0], a_indices=[0, 1], **labels)
    R[0, 1] = -np.inf
    assert sa_rl.solve(FiniteMDP.from_arrays(P, R, "sas"), 0.9).v[0] == pytest.approx(-10)


@pytest.mark.parametrize("uses_model", [True, False])
def test_policy_may_omit_only_terminal_states(uses_model):
    env = FiniteMDP.from_env("FrozenLake-v1") if uses_model else "FrozenLake-v1"
    optimal = sa_rl.solve(env, 0.9)
    is_terminal = np.isin(np.arange(16), [5, 7, 11, 12, 15])
    for policy in (
        np.where(is_terminal[:, None], 0, optimal.policy),
        np.where(is_terminal[:, None], np.nan, optimal.policy),
        np.where(is_terminal, -1, optimal.actions),
    ):
        np.testing.assert_allclose(sa_rl.evaluate(env, policy, 0.9).v, optimal.v, atol=1e-12)
    with pytest.raises(ValueError, match="state 0 sum to 0"):
        sa_rl.evaluate(env, np.zeros((16, 4)), 0.9)


class OneStepEnv(gym.Env):
    """An environment without a model, in which state 0 leads to state 1 with reward 1."""

    observation_space, action_space = Discrete(2), Discrete(3)

    def __init__(self, terminates):
        self.terminates = terminates

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 1, 1.0, self.terminates, False, {}


def test_omitted_state_of_a_live_environment_must_be_terminal():
    options = {"policy": [[1, 0, 0], [0, 0, 0]], "gamma": 0.9, "stepsize": 0.5}
    assert NStepTD(OneStepEnv(True), **options).learn(100).values[0] == pytest.approx(1)
    with pytest.raises(ValueError, match="policy gives no action in state 1"):
        NStepTD(OneStepEnv(False), **options).learn(100)
