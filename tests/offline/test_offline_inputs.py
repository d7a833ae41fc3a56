"""Datasets and policies from pandas, Parquet, Minari and CSV, and the two commands."""

import json

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

from sa_rl import (
    PolicyTable,
    Transitions,
    estimate_mdp,
    estimate_policy_value,
    improve_policy,
    solve,
)
from sa_rl.cli import main

POLICY = {"ill": "treat", "mild": "wait"}


@pytest.fixture
def frame():
    """Episodes in which POLICY earns 1 + 2, and the opposite policy earns 0."""
    rows = [
        ("ill", "treat", 1.0, "mild", False),
        ("mild", "wait", 2.0, "well", True),
        ("ill", "wait", 0.0, "mild", False),
        ("mild", "treat", 0.0, "well", True),
    ]
    frame = pd.DataFrame(rows * 30, columns=["State", "action", "reward", "next_state", "terminal"])
    return frame.assign(episode=np.arange(120) // 2, propensity=0.5)


@pytest.mark.parametrize(
    "policy",
    [
        POLICY,
        POLICY.get,
        pd.Series(POLICY),
        {"mild": {"wait": 1.0}, "ill": {"treat": 1.0, "wait": 0.0}},
        pd.DataFrame({"state": ["mild", "ill"], "action": ["wait", "treat"]}),
        pd.DataFrame({"wait": [1, 0], "treat": [0, 1]}, index=["mild", "ill"]),
        [0, 1, -1],
    ],
)
def test_every_form_of_a_policy_has_the_same_value(frame, policy):
    assert estimate_policy_value(frame, policy, gamma=1).value == pytest.approx(3)


@pytest.mark.parametrize("dtype", ["category", "string[pyarrow]", object])
def test_parquet_file_keeps_labels(frame, tmp_path, dtype):
    frame.astype({"State": dtype}).set_index("episode").to_parquet(tmp_path / "data.parquet")
    dataset = Transitions.from_parquet(tmp_path / "data.parquet")
    assert dataset.state_labels == ["ill", "mild", "well"]
    assert dataset.rewards.tolist() == frame.reward.tolist()


@pytest.mark.parametrize(
    ("column", "value", "problem"),
    [
        ("reward", np.nan, "missing value"),
        ("reward", "high", "not a finite number"),
        ("State", None, "missing value"),
        ("action", " ", "missing value"),
        ("terminal", 2, "not true or false"),
        ("propensity", 0, "above 0"),
        ("State", "mlid", "not a state of policy. Did you mean 'mild'"),
    ],
)
def test_invalid_cell_is_named_by_row_and_column(frame, column, value, problem):
    frame = frame.astype(object)
    frame.loc[7, column] = value
    with pytest.raises(ValueError, match=f"(?i)row 7: .* in the column {column} .*{problem}"):
        estimate_policy_value(frame, POLICY)


def test_solution_needs_labels_to_match_named_states(frame):
    model = estimate_mdp(frame)
    solution = solve(model, 1)
    with pytest.raises(TypeError, match="Pass PolicyTable"):
        estimate_policy_value(frame, solution)
    table = PolicyTable(solution.policy, model.state_labels, model.action_labels)
    assert estimate_policy_value(frame[2:], table, gamma=1).value == pytest.approx(3)


def test_interleaved_episodes_raise_value_error(frame):
    with pytest.raises(ValueError, match=r"row 60 \(index 1\).*Sort the rows"):
        Transitions.from_dataframe(frame.sort_values(["State", "episode"]))


def test_id_outside_the_policy_array_raises_value_error():
    with pytest.raises(ValueError, match="row 1: 5 in the column action is outside"):
        estimate_policy_value(Transitions([0, 0], [0, 5], [0, 0], [0, 0]), [[0.5, 0.5]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("state,action\nill,treat\nmild,wiat", "line 3: 'wiat' in the column action.*'wait'"),
        ("state,action\nill,treat\nill,wait", "line 3: 'ill' in the column state is listed twice"),
        ("state,action,probability\nill,treat,0.5", "line 2: .* do not sum to 1"),
    ],
)
def test_invalid_policy_file_raises_value_error(frame, tmp_path, text, message):
    (tmp_path / "policy.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        estimate_policy_value(frame, tmp_path / "policy.csv")


def test_policy_file_escapes_formulas_and_round_trips(tmp_path):
    table = PolicyTable([[1 / 3, 2 / 3], [0, 1]], ["=A1", "a,b"], ["+x", "y"])
    table.to_csv(tmp_path / "policy.csv")
    assert "'=A1,'+x," in (tmp_path / "policy.csv").read_text()
    assert PolicyTable.from_csv(tmp_path / "policy.csv").to_columns() == table.to_columns()


@pytest.mark.filterwarnings("ignore::UserWarning")  # Minari asks for an author and a link.
def test_minari_dataset_with_tuple_observations(tmp_path, monkeypatch):
    import minari

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env, returns = minari.DataCollector(gym.make("Blackjack-v1"), data_format="arrow"), []
    for seed in range(20):
        env.reset(seed=seed)
        returns.append(env.step(0)[1])
    env.create_dataset("blackjack/stick-v0")
    dataset = Transitions.from_minari("blackjack/stick-v0")
    estimate = estimate_policy_value(dataset, lambda hand: int(hand[0] > 21), gamma=1)
    assert estimate.value == pytest.approx(np.mean(returns))
    assert len(improve_policy(dataset).policy_table.state_labels[0]) == 3
    with pytest.raises(FileNotFoundError):
        Transitions.from_minari("blackjack/absent-v0")


def test_commands_improve_and_then_evaluate(frame, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    frame.to_csv("data.csv", index=False)
    options = ["data.csv", "--gamma", "1", "--value-range", "-1", "3"]
    assert main(["improve", *options, "--output", "new.csv", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["changed_states"] == ["ill", "mild"]
    assert main(["evaluate", *options, "--policy", "new.csv", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["value"] == pytest.approx(3)
    assert main(["evaluate", *options, "--policy", "new.csv"]) == 0
    assert "not a guarantee" in capsys.readouterr().out
    assert main(["improve", *options, "--output", "data.csv"]) == 2
