import dataclasses
import json
import re
import shlex
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from event_files import Events
from experiment_fixtures import CORRIDOR, LABELLED_CSV, write_file

import sa_rl
from sa_rl.cli import main
from sa_rl.cli.arguments import parse_keywords
from sa_rl.cli.commands import QUICKSTART
from sa_rl.experiment import Comparison

GARNET = ["sa_rl/Garnet-v0", "n_states=10", "n_actions=4", "branching=3", "seed=1", "--gamma=0.5"]
TWO_MODELS = """idstatefrom,idaction,idstateto,idoutcome,probability,reward
0,0,0,0,1,5
0,0,0,1,1,7
"""


@pytest.fixture(autouse=True)
def enter_project_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_file(tmp_path, "corridor.py", CORRIDOR)
    write_file(tmp_path, "model.csv", LABELLED_CSV)
    write_file(tmp_path, "two.csv", TWO_MODELS)


@pytest.fixture
def run_command(capsys):
    def capture_output(*arguments):
        status, output = main(arguments), capsys.readouterr()
        assert status == 0, output.err
        return output.out

    return capture_output


@pytest.fixture
def run_json_command(run_command):
    def reject_constant(constant):
        raise AssertionError(f"{constant} is not JSON")

    return lambda *arguments: json.loads(
        run_command(*arguments, "--json"), parse_constant=reject_constant
    )


def test_help_loads_no_heavy_library():
    script = "import runpy, sys, atexit; atexit.register(lambda: print(*sys.modules));"
    script += "runpy.run_module('sa_rl', run_name='__main__')"
    output = subprocess.check_output([sys.executable, "-c", script, "--help"], text=True)
    assert {"run", "solve", "analyze", "plan"} <= set(output.split())
    assert not {"numba", "scipy", "matplotlib", "pydantic", "torch"} & set(output.split())


@pytest.mark.parametrize(
    ("arguments", "value"),
    [
        (["FrozenLake-v1"], 0.542026),
        (["FrozenLake-v1", "map_name=8x8"], 0.414640),
        (["gymnasium.envs:FrozenLake-v1", "is_slippery=False", "--gamma", "0.9"], 0.9**5),
        (["CliffWalking-v1", "--gamma", "1"], -13),
        (["corridor.py:Corridor", "length=4", "prize=2.5", "--gamma", "0.5"], 2.5 / 8),
        (["two.csv", "--model", "1", "--gamma", "0.9"], 70),
    ],
)
def test_solve_gives_known_values(run_json_command, arguments, value):
    assert run_json_command("solve", *arguments)["start_value"] == pytest.approx(value, abs=1e-6)


def test_solve_preserves_csv_labels(run_json_command, run_command):
    output = run_json_command("solve", "model.csv", "--gamma", "0.5")
    assert (output["states"], output["actions"], output["policy"]) == ([10, 20], [7, 9], [9, 9])
    assert output["q"] == [pytest.approx([4, 6]), [None, pytest.approx(8)]]
    assert re.search(r"20 +8\.000000 +9", run_command("solve", "model.csv", "--gamma", "0.5"))


def test_solve_finds_the_gain_and_the_worst_case(run_json_command):
    assert run_json_command("solve", "model.csv", "--average")["gain"] == pytest.approx(3.5)
    # An adversary with all the mass always leads back to state 10, which then earns 2 a step.
    robust = run_json_command("solve", "model.csv", "--gamma=0.5", "--uncertainty=Contamination(1)")
    assert robust["v"] == pytest.approx([4, 7])


def test_solve_truncates_state_list_without_all_option(run_command):
    assert "and 450 more" in run_command("solve", "Taxi-v4")
    assert "\n499 " in run_command("solve", "Taxi-v4", "--all")


def test_analyze_agrees_with_the_agent(run_json_command, run_command):
    mdp = sa_rl.envs.garnet(10, 4, 3, seed=1)
    agent = sa_rl.agents.NStepTD(mdp, gamma=0.5, n=2, stepsize=sa_rl.PerVisit(3, 4))
    arguments = "analyze", *GARNET, "--agent=NStepTD", "--set=n=2", "--set=stepsize=PerVisit(3, 4)"
    output, bounds = (
        run_json_command(*arguments, "--steps=1e6", "--delta=0.1"),
        agent.bounds(10**6, 0.1),
    )
    assert output["bounds"]["visit"]["value"] == pytest.approx([bounds["visit"].value])
    assert output["bounds"]["lyapunov"]["value"] == [None]
    assert output["bounds"]["lyapunov"]["reason"] == bounds["lyapunov"].reason
    assert output["constants"]["contraction_gap"] == pytest.approx(agent.operator.contraction_gap)
    assert "visit bound (95%)" in run_command(*arguments, "--steps=1e6")


def test_planned_stepsize_reaches_target_bound(run_json_command):
    arguments = "sa_rl/Forest-v0", "--gamma=0.5"
    budget = run_json_command("plan", *arguments, "--epsilon=0.1")["guaranteed"]
    stepsize = "--set=stepsize={rule}({a}, {h}, {z})".format(**budget["stepsize"])
    output = run_json_command("analyze", *arguments, stepsize, f"--steps={round(budget['steps'])}")
    assert 0.05 < output["bounds"][budget["kind"]]["value"][0] <= 0.1


def test_documented_commands_succeed(run_command):
    page = (Path(__file__).parents[2] / "docs/command-line.md").read_text(encoding="utf-8")
    commands = re.findall(r"^\$ sa-rl (.*)", page, re.MULTILINE)
    assert commands
    assert all(run_command(*shlex.split(command)) for command in commands)


def test_output_flags_estimated_model(run_command):
    dataclasses.replace(sa_rl.load_mdp("model.csv"), estimated=True).save("guess.npz")
    assert "estimated" in run_command("solve", "guess.npz")
    assert "estimated" not in run_command("solve", "model.csv")


def test_quickstart_writes_file_without_overwriting(run_command):
    run_command("quickstart")
    example_path = Path(__file__).parents[2] / "experiments/quickstart.toml"
    assert Path("quickstart.toml").read_text() == QUICKSTART.read_text() == example_path.read_text()
    assert "is valid" in run_command("run", "quickstart.toml", "--check")
    assert not Path("runs").exists()
    Path("quickstart.toml").write_text("mine")
    assert main(["quickstart"]) == 2
    assert Path("quickstart.toml").read_text() == "mine"


def test_quickstart_shows_a_bound_above_the_error(run_command):
    output = run_command("run", "quickstart", "--logdir", "my runs")
    assert "tensorboard --logdir './my runs/quickstart_1' --host 127.0.0.1" in output
    comparison = Comparison.load("my runs/quickstart_1")
    assert len(comparison) == 7
    assert all(label in output for label in comparison)
    max_value = sa_rl.solve(sa_rl.envs.garnet(8, 4, 3, seed=0), 0.7).v.max()
    for result in comparison.values():
        assert result.runs()[:, -1].max() < result.bound[1] < max_value
        assert result.bound[0] in output
    events = Events("my runs/quickstart_1/comparison")
    assert events.tags("images") == {"0 control/3 figure", "0 prediction/3 figure"}
    assert "Retrace" in events.get_series("comparison")[0][1].item().decode()
    assert "figure/values" in Events("my runs/quickstart_1/Retrace").tags("images")


def test_failed_configuration_sets_the_exit_status(tmp_path, capsys):
    write_file(tmp_path, "odd.py", "def odd(agent):\n    return [1 / (10 - agent.num_timesteps)]")
    study = 'total_timesteps = 10\nenvironments = "model.csv"\nmeasures.odd = "odd.py:odd"\n'
    write_file(tmp_path, "study.toml", study + "[algorithms.QLearning]")
    assert main(["run", "study.toml"]) == 1
    assert "QLearning failed: ZeroDivisionError" in capsys.readouterr().out


def test_sigint_preserves_finished_results(tmp_path):
    study = 'total_timesteps = 1e15\nlog_at = [10]\ngamma = 0.5\nenvironments = "model.csv"\n'
    study += '[algorithms.wild]\nagent = "QLearning"\nstepsize = 5\n[algorithms.QLearning]'
    command = [sys.executable, "-m", "sa_rl", "run", write_file(tmp_path, "study.toml", study)]
    # A process that a test runner started in the background may inherit an ignored Ctrl-C.
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, preexec_fn=restore_sigint
    ) as process:
        try:
            assert any("wild: diverged" in line for line in process.stderr)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
            assert process.stderr.read().startswith("Interrupted.")
        finally:
            process.kill()
    assert list(Comparison.load("runs/study_1")) == ["wild"]


def test_keyword_values_parse_as_python_toml_or_text():
    output = parse_keywords(
        ["a=FALSE", "b=1e3", "c=8x8", "d=(1, 2)", "e={x = true}", "f=a=b", "g=None"]
    )
    assert list(output.values()) == [False, 1000.0, "8x8", (1, 2), {"x": True}, "a=b", None]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["solve", "FrozenLak-v1"], "FrozenLake"),
        (["solve", "absent.csv"], "absent.csv"),
        (["solve", "two.csv"], "model"),
        (["solve", "corridor.py:Hall"], "Hall"),
        (["solve", "corridor.py:Corridor", "lenght=2"], "'length'"),
        (["solve", "Blackjack-v1"], "Blackjack"),
        (["solve", "model.csv", "slippery"], "KEY=VALUE"),
        (["solve", "model.csv", "--gamma", "1.5"], "gamma must"),
        (["solve", "model.csv", "--gamma", "high"], "--gamma"),
        (["solve", "model.csv", "--gama", "0.5"], "--gamma"),
        (["solve", "model.csv", "--average", "--gamma", "0.5"], "not both"),
        (["solve", "model.csv", "--uncertainty", "tv"], "TotalVariation(0.1)"),
        (["solve"], "ENV"),
        (["analyze", "model.csv", "--agent", "Retrac"], "'Retrace'"),
        (["analyze", "model.csv", "--set", "stepsze=0.1"], "'stepsize'"),
        (["analyze", "model.csv", "--steps", "-1"], "--steps"),
        (["plan", "model.csv", "--epsilon", "0"], "epsilon"),
        (["run", "absent.toml"], "absent.toml does not exist"),
        (["run", "model.csv"], "not valid TOML"),
        (["run", "quickstart", "--logdir", "model.csv"], "model.csv"),
        (["sovle"], "sovle"),
    ],
)
def test_invalid_input_prints_one_line_and_exits_with_status_2(capsys, arguments, cause):
    assert main(arguments) == 2
    output = capsys.readouterr()
    assert output.out == ""
    last_line = output.err.splitlines()[-1]
    assert last_line.startswith("sa-rl: error: ")
    assert cause in last_line
    assert "TRACEBACK" not in output.err.upper()
