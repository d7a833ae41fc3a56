"""Time whole jobs with an empty and with a filled compile cache, and print a Markdown table.

    git worktree add ../baseline ffd7694
    python experiments/benchmarks/cold_start.py --baseline ../baseline [JOB ...]

Each time is the CPU time of one new process, imports included. `--baseline` adds the cold time of
another checkout, on the same work.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SHORT_JOB = "from sa_rl.agents import QLearning; QLearning('Taxi-v4', seed=0).learn(10_000)"
README_EXAMPLE = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[
    0
]
JOBS = {
    "short": ["-c", SHORT_JOB],
    "readme": ["-c", README_EXAMPLE],
    "quickstart": ["-m", "sa_rl", "run", str(ROOT / "experiments" / "quickstart.toml")],
}


def measure_cpu_seconds(arguments: list[str], checkout: Path, cache_directory: str) -> float:
    """Return the CPU time of `python *arguments`, which imports sa_rl from `checkout`."""
    variables = os.environ | {"PYTHONPATH": str(checkout), "NUMBA_CACHE_DIR": cache_directory}
    with tempfile.TemporaryDirectory() as output_directory:
        start, command = os.times(), [sys.executable, *arguments]
        subprocess.run(
            command, cwd=output_directory, env=variables, check=True, stdout=subprocess.DEVNULL
        )
        end = os.times()
    return end.children_user + end.children_system - start.children_user - start.children_system


def measure_job(arguments: list[str], baseline: Path | None) -> list[float]:
    """Return the cold and warm times and their ratio, then the baseline's time and its ratio."""
    with tempfile.TemporaryDirectory() as cache_directory:
        cold, warm = (measure_cpu_seconds(arguments, ROOT, cache_directory) for _ in range(2))
    if baseline is None:
        return [cold, warm, cold / warm]
    with tempfile.TemporaryDirectory() as cache_directory:
        baseline_cold = measure_cpu_seconds(arguments, baseline.resolve(), cache_directory)
    return [cold, warm, cold / warm, baseline_cold, cold / baseline_cold]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", choices=JOBS, help="all by default")
    parser.add_argument("--baseline", type=Path, help="a checkout of another version")
    options = parser.parse_args()
    if options.baseline and not (options.baseline / "sa_rl").is_dir():
        parser.error(f"--baseline must be a checkout that contains sa_rl/, got {options.baseline}")
    columns = ["Job", "Cold, s", "Warm, s", "Cold / warm"]
    columns += ["Baseline cold, s", "Cold / baseline"] if options.baseline else []
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for name in options.jobs or JOBS:
        cells = (f"{value:.3g}" for value in measure_job(JOBS[name], options.baseline))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
