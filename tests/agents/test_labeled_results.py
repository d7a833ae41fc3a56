import dataclasses
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest
from nbclient import NotebookClient

import sa_rl
from sa_rl.agents import NStepTD, QLearning
from sa_rl.cli import main
from sa_rl.mdp.state_grid import find_state_grid

# Selling ends the episode with the reward 1 or 4. Only a new item can wait, and then it is old.
SHOP = sa_rl.FiniteMDP.from_outcomes(
    [0, 0, 1],
    [0, 1, 1],
    1.0,
    [1, 2, 2],
    [0.0, 1.0, 4.0],
    [False, True, True],
    start=0,
    state_labels=["=new", "<b>old</b>", "sold"],
    action_labels=["wait", "sell"],
)


def create_solved_agent(env, **settings):
    q = sa_rl.solve(env, 0.5).q
    return QLearning(env, gamma=0.5, initial=np.where(np.isfinite(q), q, 0.0), **settings)


def test_solution_and_agent_tabulate_values_with_labels():
    solution = sa_rl.solve(SHOP, 0.5)
    frame = solution.to_dataframe()
    assert list(frame) == ["state", "action", "value", "q[wait]", "q[sell]"]
    assert frame.iloc[0].tolist() == ["=new", "wait", 2.0, 2.0, 1.0]
    assert frame.iloc[1].tolist() == ["<b>old</b>", "sell", 4.0, -np.inf, 4.0]
    assert pd.isna(frame["action"][2])
    pd.testing.assert_frame_equal(create_solved_agent(SHOP).to_dataframe(), frame)
    assert repr(solution) == "Solution(3 states, 2 actions: the value at the start is 2)"


def test_horizon_adds_a_period_column():
    frame = sa_rl.solve(SHOP, horizon=2).to_dataframe().set_index(["period", "state"])
    assert [frame["action"][period, "=new"] for period in (0, 1)] == ["wait", "sell"]
    agent_frame = QLearning(SHOP, horizon=2).to_dataframe().set_index(["period", "state"])
    assert agent_frame.index.equals(frame.index)


def test_stochastic_policy_has_probability_columns():
    frame = NStepTD(SHOP, gamma=0.5).to_dataframe()
    assert list(frame) == ["state", "probability[wait]", "probability[sell]", "value"]
    assert frame["probability[sell]"][:2].tolist() == [0.5, 1.0]


def test_certificates_tabulate_legal_actions():
    agent = QLearning(SHOP, gamma=0.5, seed=0).learn(3000)
    frame = agent.certify().to_dataframe()
    assert frame["action"].tolist() == ["wait", "sell", "sell"]
    assert ((frame["lower"] <= [2, 1, 4]) & (frame["upper"] >= [2, 1, 4])).all()
    assert frame["is_proven_optimal"].tolist() == [True, False, True]
    assert agent.certify_policy().to_dataframe()["action"][:2].tolist() == ["wait", "sell"]


def test_html_escapes_labels():
    agent = QLearning(SHOP, gamma=0.5, name="<b>old</b>")
    comparison = sa_rl.compare({"<b>old</b>": agent}, 100)
    results = sa_rl.solve(SHOP, 0.5), agent, agent.certify(), agent.certify_policy(), comparison
    for result in results:
        assert "&lt;b&gt;old" in result._repr_html_()
        assert "<b>" not in result._repr_html_()


def test_comparison_tabulates_final_values_and_curves():
    algorithms = {"QLearning": {"grid": {"stepsize": [0.1, 0.5]}}}
    comparison = sa_rl.compare(algorithms, 100, environments={"shop": SHOP}, gamma=0.5, n_runs=2)
    frame, curves = comparison.to_dataframe(), comparison.to_dataframe(curves=True)
    assert frame["samples"].tolist() == [100, 100]
    assert frame["value"].tolist() == pytest.approx([r.final().value for r in comparison.values()])
    assert curves["samples"].tolist() == [step for r in comparison.values() for step in r.steps]


def test_solved_policy_file_feeds_evaluate(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    SHOP.save("shop.npz")
    solve = ["solve", "shop.npz", "--gamma", "0.5", "--output"]
    assert not main([*solve, "policy.csv"])
    assert Path("policy.csv").read_text().splitlines()[:2] == [
        "state,action,value",
        "'=new,wait,2.0",
    ]
    assert main([*solve, "policy.csv"]) == 2
    assert not main([*solve, "periods.csv", "--horizon", "2"])
    assert pd.read_csv("periods.csv")["action"].tolist() == ["wait", "sell", "sell", "sell"]
    episodes = "'=new,wait,0,<b>old</b>,0\n<b>old</b>,sell,4,sold,1\n'=new,sell,1,sold,1\n"
    Path("data.csv").write_text("state,action,reward,next_state,terminated\n" + episodes * 50)
    capsys.readouterr()
    assert not main(["evaluate", "data.csv", "--policy", "policy.csv", "--gamma", "0.5", "--json"])
    assert '"value": 2.0' in capsys.readouterr().out


@pytest.mark.parametrize(
    ("env", "shape", "directions"),
    [
        ("FrozenLake8x8-v1", (8, 8), [[0, -1], [1, 0], [0, 1], [-1, 0]]),
        ("CliffWalking-v1", (4, 12), [[-1, 0], [0, 1], [1, 0], [0, -1]]),
    ],
)
def test_grid_matches_gymnasium_documentation(env, shape, directions):
    model = sa_rl.FiniteMDP.from_env(env)
    grid = find_state_grid(model.state_labels, model.action_labels, model)
    assert (len(grid.row_labels), len(grid.column_labels)) == shape
    assert grid.directions.tolist() == directions


def test_gridworld_plot_has_values_and_arrows():
    (axes,) = create_solved_agent(sa_rl.envs.gridworld(["S.", "#G"])).plot_values().axes
    np.testing.assert_allclose(axes.images[0].get_array().filled(-1), [[0.5, 1], [-1, -1]])
    (arrows,) = axes.collections
    assert np.sign([arrows.U, arrows.V]).T.tolist() == [[1, 0], [0, 1]]  # Right, then down.


def test_plots_without_geometry_use_bars_or_a_heat_map():
    agent = create_solved_agent(SHOP)
    assert [bar.get_height() for bar in agent.plot_values().axes[0].patches[:2]] == [2, 4]
    assert agent.plot_policy().axes[0].lines[0].get_ydata()[:2].tolist() == [0, 1]
    labels = [(i, f"${j}^$") for i in range(2) for j in range(3)]
    agent = create_solved_agent(
        dataclasses.replace(sa_rl.envs.garnet(6, 4, 3), state_labels=labels)
    )
    figure = agent.plot_policy()
    np.testing.assert_array_equal(figure.axes[0].images[0].get_array().ravel(), agent.policy)
    assert figure._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match="period"):
        agent.plot_values(period=1)


def test_example_notebook_runs(tmp_path):
    notebook = nbformat.read(Path(__file__).parents[2] / "docs" / "example.ipynb", as_version=4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 3
    assert len(pd.read_csv(tmp_path / "policy.csv")) == 16
    assert len(pd.read_csv(tmp_path / "comparison.csv")) == 2
