"""Start-up, the command line, analysis, files, logging, and how time and memory grow."""

import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from timing import GAMMA, Row, build_garnet, create_training_job, measure_seconds, register_section

import sa_rl
from sa_rl import agents


def create_process_job(*arguments: str) -> Callable[[], Any]:
    return partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True)


def analyze_agent(name: str) -> None:
    agent = agents.QLearning(name, gamma=GAMMA, seed=0).learn(1_000_000)
    agent.bounds(10**7), agent.forecast(10**7), agent.certify()


@register_section("jobs", "Job | Seconds")
def benchmark_jobs() -> Iterator[Row]:
    directory = Path(tempfile.mkdtemp())
    script = "from sa_rl.agents import QLearning; QLearning('FrozenLake-v1').learn(10**6)"
    model = build_garnet(50_000)
    forecast = lambda: agents.QLearning(sa_rl.envs.garnet(50, 4, 3), gamma=GAMMA).forecast(10**12)  # noqa: E731
    jobs = {
        "`import sa_rl`": create_process_job("-c", "import sa_rl"),
        "`sa-rl --help`": create_process_job("-m", "sa_rl", "--help"),
        "A script that trains 1e6 steps on FrozenLake": create_process_job("-c", script),
        "`sa-rl solve Taxi-v4`": create_process_job("-m", "sa_rl", "solve", "Taxi-v4"),
        "`sa-rl analyze Taxi-v4`": create_process_job("-m", "sa_rl", "analyze", "Taxi-v4"),
        "`sa-rl plan FrozenLake-v1`": create_process_job(
            "-m", "sa_rl", "plan", "FrozenLake-v1", "--gamma=0.9"
        ),
        "All bounds, forecast and certificate on Taxi": partial(analyze_agent, "Taxi-v4"),
        "A forecast of 1e12 steps on a 50×4 Garnet": forecast,
    }
    for suffix in "csv", "npz":
        model.save(path := directory / f"model.{suffix}")
        jobs[f"`load_mdp`, 1e6 outcomes, {suffix}"] = partial(sa_rl.load_mdp, path)
    for name, job in jobs.items():
        yield name, *measure_seconds(job, repeats=2)
    for file in directory.iterdir():
        file.unlink()
    directory.rmdir()


@register_section("command", "States | Runs | Steps | Script, s | `sa-rl run`, s")
def benchmark_command_line() -> Iterator[Row]:
    """Time Q-learning in a script and in `sa-rl run`, which also writes logs and a report."""
    for n_states, n_runs, n_steps in (16, 1, 1e9), (500, 256, 1e7), (100_000, 1, 2e8):
        with tempfile.TemporaryDirectory() as directory:
            build_garnet(n_states).save(model := Path(directory, "model.npz"))
            (file := Path(directory, "speed.toml")).write_text(
                f"total_timesteps = {n_steps}\ngamma = {GAMMA}\nn_runs = {n_runs}\n"
                'environments = ["model.npz"]\n[algorithms.QLearning]\n'
            )
            script = (
                "import sys; from sa_rl.agents import QLearning\n"
                f"QLearning(sys.argv[1], gamma={GAMMA}, n_runs={n_runs}).learn({n_steps})"
            )
            times = measure_seconds(
                create_process_job("-c", script, str(model)),
                partial(run_experiment, file),
                repeats=1,
            )
        yield f"{n_states:,}", n_runs, f"{n_steps:.0e}", *times


def run_experiment(file: Path) -> None:
    with tempfile.TemporaryDirectory() as log_directory:
        create_process_job("-m", "sa_rl", "run", str(file), "--logdir", log_directory)()


@register_section("logging", "Process | Runs | Plain, s | With TensorBoard, s | Ratio")
def benchmark_logging() -> Iterator[Row]:
    """Time about 10 s of training in a new process, which includes the imports for logging."""
    for name, n_runs in ("FrozenLake-v1", 1), ("Taxi-v4", 64):
        trial = 10**8 // n_runs
        (elapsed,) = measure_seconds(
            create_training_job(agents.QLearning, name, trial, n_runs=n_runs)
        )
        n_steps = int(trial * 10 / elapsed)
        with tempfile.TemporaryDirectory() as directory:
            script = (
                "import sys; from sa_rl.agents import QLearning\n"
                f"QLearning({name!r}, gamma=0.9, n_runs={n_runs}, seed=0,"
                f" tensorboard_log=sys.argv[1] or None).learn({n_steps})"
            )
            unlogged, logged = measure_seconds(
                create_process_job("-c", script, ""),
                create_process_job("-c", script, directory),
                repeats=3,
            )
        yield name, n_runs, unlogged, logged, logged / unlogged


@register_section("scaling", "States | Steps | Runs | Seconds | Peak MB")
def benchmark_scaling() -> Iterator[Row]:
    for n_states, n_steps, n_runs in [
        (10_000, 10**6, 4),
        (100_000, 10**6, 4),
        (10_000, 10**7, 4),
        (10_000, 10**8, 4),
        (10_000, 10**6, 40),
    ]:
        job = create_training_job(agents.QLearning, build_garnet(n_states), n_steps, n_runs=n_runs)
        (elapsed,) = measure_seconds(job, repeats=2)
        tracemalloc.start()
        job()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        yield f"{n_states:,}", f"{n_steps:.0e}", n_runs, elapsed, peak / 1e6


@register_section("million", "Job | Seconds | Peak GB")
def benchmark_million_states() -> Iterator[Row]:
    """Measure time and peak memory on Linux. `ru_maxrss` would include the parent process."""
    script = (
        "import sa_rl\n"
        "mdp = sa_rl.envs.garnet(10**6, 4, 5)\n"
        "sa_rl.solve(mdp, 0.9)\n"
        "sa_rl.agents.QLearning(mdp, gamma=0.9).learn(10**7).errors()\n"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    start_time, kilobytes = time.perf_counter(), int(create_process_job("-c", script)().stdout)
    job = "Build, solve and train 1e7 steps on a Garnet of 1e6 states, then `errors()`"
    yield job, time.perf_counter() - start_time, kilobytes * 1024 / 1e9
