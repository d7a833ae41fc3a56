"""Files that released versions saved open whole, and saved agents resume as they did then."""

import json
from pathlib import Path

import numpy as np
import pytest

import sa_rl
from sa_rl.agents import Agent
from sa_rl.experiment import Comparison

RELEASE = Path(__file__).with_name("0.3.0")
DESCRIPTIONS = json.loads((RELEASE / "agents.json").read_text())
WEIGHTS = dict(np.load(RELEASE / "weights.npz"))
RESUME_STEP_COUNT = 763


def load_agent(name):
    env = sa_rl.envs.SpacesOnly(4, 3) if name == "dataset" else None
    return Agent.load(RELEASE / "agents" / f"{name}.npz", env=env)


@pytest.mark.parametrize("name", DESCRIPTIONS)
def test_released_agent_opens_with_its_state_and_settings(name):
    agent, expected = load_agent(name), DESCRIPTIONS[name]
    assert type(agent).__name__ == expected["class"]
    assert agent.settings() == expected["settings"]
    assert agent.num_timesteps == expected["num_timesteps"]
    assert agent.episodes.tolist() == expected["episodes"]
    assert agent.history["step"].tolist() == expected["history_steps"]
    np.testing.assert_allclose(agent.all_weights, WEIGHTS[f"{name}/saved"], rtol=1e-13)


@pytest.mark.parametrize("name", ["registered-id", "window", "federation", "presample-buffer"])
def test_released_agent_keeps_its_transition_counts(name):
    expected = DESCRIPTIONS[name]["certified_error"]
    assert load_agent(name).certify().error == pytest.approx(expected)


@pytest.mark.parametrize("name", [name for name in DESCRIPTIONS if name != "dataset"])
def test_released_agent_resumes_on_the_same_random_stream(name):
    agent = load_agent(name).learn(RESUME_STEP_COUNT)
    np.testing.assert_allclose(agent.all_weights, WEIGHTS[f"{name}/resumed"], rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("suffix", ["npz", "csv"])
def test_released_models_keep_their_values_labels_and_time_limit(suffix):
    lake = sa_rl.load_mdp(RELEASE / "models" / f"lake.{suffix}")
    assert lake.time_limit == 100
    assert sa_rl.solve(lake, 0.99).start_value == pytest.approx(0.542026, abs=1e-6)
    pump = sa_rl.load_mdp(RELEASE / "models" / f"pump.{suffix}")
    values = dict(zip(pump.state_labels, sa_rl.solve(pump, 0.9).v, strict=True))
    good = (5 - 0.09 * 3) / (1 - 0.81 - 0.081)
    assert values == pytest.approx({"good": good, "worn": 0.9 * good - 3, "broken": -10})
    assert pump.start[list(pump.state_labels).index("good")] == 1


def test_released_experiment_opens_with_its_summary():
    comparison = Comparison.load(RELEASE / "experiment")
    assert comparison["TD n=3"].runs("error/true").shape[0] == 2
    saved_rows = (RELEASE / "experiment" / "summary.txt").read_text().splitlines()
    saved_row = next(row for row in saved_rows if "n=3" in row)
    assert saved_row in str(comparison).splitlines()
