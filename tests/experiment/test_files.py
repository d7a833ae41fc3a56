import dataclasses
import pickle
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from experiment_fixtures import (
    CORRIDOR,
    GARNET,
    LABELLED_CSV,
    SCALED_Q,
    assert_results_equal,
    write_file,
)
from toy_envs import Simulator

import sa_rl
from sa_rl.agents.registry import get_named_agents
from sa_rl.envs.adapters.environment import open_environment
from sa_rl.experiment import Sweep
from sa_rl.experiment.building import build_learner
from sa_rl.experiment.inputs import InputFiles

HEADER = "total_timesteps = 1e3\ngamma = 0.5\nn_runs = 2\nlog_at = [100]\n"


def load_sweep(directory, body, header=HEADER, environments=GARNET):
    return Sweep.from_file(write_file(directory, "study.toml", f"{header}\n{environments}\n{body}"))


def build_agent(directory, body):
    return load_sweep(directory, body).trials[0].build_learner()


@pytest.mark.parametrize("name", get_named_agents())
def test_every_agent_can_be_named(tmp_path, name):
    fields = {field.name for field in dataclasses.fields(get_named_agents()[name].algorithm_type)}
    body = f"[algorithms.{name}]\n"
    body += 'uncertainty = "Contamination(0.1)"\n' * ("uncertainty" in fields)
    body += 'features = "RandomFeatures(3)"\n' * (name in ("GTD2", "TDC"))
    agent = build_agent(tmp_path, body)
    assert type(agent) is get_named_agents()[name]
    assert agent.gamma == (0.5 if agent.algorithm.discounted else None)


def test_documented_example_is_valid(tmp_path):
    page = (Path(__file__).parents[2] / "docs/experiments.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```toml\n(.*?)```", page, re.DOTALL)
    assert len(Sweep.from_file(write_file(tmp_path, "example.toml", example)).trials) == 8


def test_tables_and_calls_become_objects(tmp_path):
    np.save(tmp_path / "start.npy", np.arange(3.0))
    agent = build_agent(
        tmp_path,
        """
        [algorithms.TDLambda]
        lam = 0.25
        stepsize = { type = "Polynomial", a = 2, h = 30, z = 0.75 }
        features = "StateAggregation(3)"
        initial = { file = "start.npy" }
        policy = { type = "optimal", epsilon = 0.2 }
        """,
    )
    assert (agent.algorithm.lam, agent.stepsize) == (0.25, sa_rl.Polynomial(2, 30, 0.75))
    assert agent.values.tolist() == [0, 0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert agent.policy == pytest.approx(0.8 * sa_rl.solve(agent.model, 0.5).policy + 0.05)


def test_federated_agents_have_their_own_behaviors(tmp_path):
    behaviors = '["uniform", "random(3)", [0, 1, 0, 1, 0, 1, 0, 1, 0, 1]]'
    agent = build_agent(tmp_path, f"[algorithms.QLearning]\nfederation.behaviors = {behaviors}")
    uniform, random, fixed = (task.behavior for task in agent.resolved.tasks)
    assert (uniform == 0.25).all()
    assert len(np.unique(random)) == 40
    assert fixed[:, 1].tolist() == [0, 1] * 5


def test_critic_accepts_settings(tmp_path):
    agent = build_agent(tmp_path, '[algorithms.NaturalActorCritic]\ncritic = "Retrace(n=3)"')
    assert agent.algorithm.critic.n == 3


def test_copied_inputs_reproduce_results(tmp_path):
    write_file(tmp_path, "own/envs/corridor.py", CORRIDOR)
    write_file(tmp_path, "own/agents/scaled.py", SCALED_Q)
    write_file(tmp_path, "own/studies/model.csv", LABELLED_CSV)
    environments = """
        metric = "largest"
        measures.largest = "../agents/scaled.py:get_max_value"
        environments.file.env = "model.csv"
        environments.corridor = { env = "../envs/corridor.py:Corridor", options.prize = 4.0 }
    """
    body = '[algorithms.mine]\nagent = "../agents/scaled.py:ScaledQ"\ngrid.scale = [1, 3]'
    first = load_sweep(tmp_path / "own/studies", body, HEADER, environments).run(tmp_path / "runs")
    finals = [result.final().value for result in first.values()]
    assert finals == pytest.approx([8, 24, 4, 12], rel=1e-3)

    (tmp_path / "own").rename(tmp_path / "gone")
    assert_results_equal(first, Sweep.from_file(first.folder / "inputs/studies/study.toml").run())


def test_worker_reloads_helper_modules_for_each_experiment(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_file(tmp_path, "first.py", "from level_helper import LEVEL\ndef level(): return LEVEL")
    for level in (1, 2):
        write_file(tmp_path, "level_helper.py", f"LEVEL = {level}")
        inputs = InputFiles(tmp_path)
        inputs.read_file("level_helper.py"), inputs.read_file("first.py")
        assert pickle.loads(pickle.dumps(inputs)).get_member("first.py:level")() == level


def test_edited_input_prevents_resume(tmp_path):
    def raise_interrupt(message):
        raise KeyboardInterrupt

    def load_sweep_for_model(model):
        write_file(tmp_path, "model.csv", model)
        return load_sweep(
            tmp_path, "[algorithms.QLearning]", HEADER, 'environments = ["model.csv"]'
        )

    with pytest.raises(KeyboardInterrupt):
        load_sweep_for_model(LABELLED_CSV).run(tmp_path, on_message=raise_interrupt)
    assert (
        load_sweep_for_model(LABELLED_CSV.replace(",5", ",6")).run(tmp_path).folder.name
        == "study_2"
    )
    assert load_sweep_for_model(LABELLED_CSV).run(tmp_path, resume=False).folder.name == "study_3"
    assert load_sweep_for_model(LABELLED_CSV).run(tmp_path).folder.name == "study_1"


def test_baselines_share_metric_with_agents(tmp_path):
    pytest.importorskip("stable_baselines3")
    header = "total_timesteps = 64\ngamma = 0.5\nn_runs = 2\nlog_at = [32]\n"
    body = "[algorithms.QLearning]\n[algorithms.DQN]\nlearning_starts = 16\nbuffer_size = 100\n"
    assert {trial.metric for trial in load_sweep(tmp_path, body, header).trials} == {"error/true"}
    body += "[algorithms.PPO]\nn_steps = 16\nbatch_size = 16\nn_epochs = 1\n[algorithms.A2C]\n"
    comparison = load_sweep(tmp_path, body, header).run(tmp_path)
    optimal_return = sa_rl.solve(sa_rl.envs.garnet(10, 4, 3, seed=1), 0.5).start_value
    for result in comparison.values():
        assert (result.metric, result.steps.tolist()) == ("policy/return", [32, 64])
        assert result.runs().shape == (2, 2)
        assert (result.runs() <= optimal_return + 1e-9).all()
    with pytest.raises(ValueError, match="Did you mean 'learning_rate'"):
        load_sweep(tmp_path, "[algorithms.DQN]\nlearning_rte = 0.1")
    with pytest.raises(ValueError, match="batch_size"):
        load_sweep(tmp_path, "[algorithms.PPO]\nbatch_size = 1")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[algorithms.QLerning]", "Did you mean 'QLearning'?"),
        ("[algorithms.TDLambda]\nlamda = 0.5", "Did you mean 'lam'?"),
        ("[algorithms.QLearning]\ngrid.step_size = [0.1]", "Did you mean 'stepsize'?"),
        ("[algorithms.QLearning]\ngrids.stepsize = [0.1]", "Did you mean 'grid'?"),
        ('[algorithms.mine]\nagnet = "QLearning"', "Did you mean 'agent'?"),
        ("[algorithms.QLearning]\nstepsize = 'PerVist(1)'", "Did you mean 'PerVisit'?"),
        ("[algorithms.QLearning]\nstepsize = 'PerVisit(print(1))'", "literal arguments"),
        ("[algorithms.QLearning]\nstepsize = { a = 1 }", "requires a type"),
        ("[algorithms.QLearning]\nfederation.agents = 2", "Did you mean 'n_agents'?"),
        ("[algorithms.NStepTD]\npolicy = 'optimum'", "Did you mean 'optimal'?"),
        ("[algorithms.NStepTD]\ngrid.n = [1, 0]", "'NStepTD n=0': n must be"),
        ("[algorithms.NStepTD]\ngrid.n = 4", "n must be a list"),
        ("[algorithms.NStepTD]\ngrid.n = []", "n must be a list"),
        ("[algorithms.QLearning]\ngamma = 1.5", "gamma must"),
        ("[algorithms.QLearning]\ntensorboard_log = 'x'", "no setting 'tensorboard_log'"),
        ("[algorithms.mine]\nagent = 'absent.py:Mine'", "does not exist"),
        ("[algorithms.Federated]", "federation = {"),
        ("[algorithm.QLearning]", "Did you mean 'algorithms'?"),
        ("option = {}\n[algorithms.QLearning]", "Did you mean 'options'?"),
        ("[algorithms.QLearning", "not valid TOML"),
        ("", "algorithms is missing"),
        (f"[algorithms.NStepTD]\ngrid = {{n = {[1] * 101}, seed = {[1] * 100}}}", "10,100"),
    ],
)
def test_invalid_algorithm_entry_raises_before_training(tmp_path, body, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        load_sweep(tmp_path, body)


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("total_timestep = 10", "Did you mean 'total_timesteps'?"),
        ("total_timesteps = 'many'", "must be an integer"),
        ("total_timesteps = 10\nlog_at = [20]", "must not exceed total_timesteps"),
        ("total_timesteps = 10\nmetric = 'error/truth'", "Did you mean 'error/true'?"),
        ("total_timesteps = 10\nmetric = 'policy/return'", "looks for the best policy"),
    ],
)
def test_invalid_top_level_key_raises_value_error(tmp_path, header, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        load_sweep(tmp_path, "[algorithms.NStepTD]", header)


@pytest.mark.parametrize("key", ["policy", "behavior"])
def test_uniform_under_live_masks_is_never_replaced_by_another_default(tmp_path, key):
    mdp = sa_rl.envs.garnet(4, 2, 2)
    live = open_environment(lambda: Simulator(mdp), action_mask=lambda state: [1, state > 0])
    build_learner("Retrace", {key: "uniform"}, {}, live, InputFiles(tmp_path))
    with pytest.raises(ValueError, match=f'{key} = "uniform" requires the legal actions'):
        build_learner("SARSA", {key: "uniform"}, {}, live, InputFiles(tmp_path))
