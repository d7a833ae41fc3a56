"""`sa-rl run`: an experiment file, from validation to the table."""

import os
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path

from rich.console import Console

from sa_rl.experiment.output_directory import FIGURES_DIRECTORY, RESULTS_FILE, SETTINGS_FILE
from sa_rl.experiment.sweep import Sweep
from sa_rl.experiment.table import build_summary_report
from sa_rl.tracking.report import TEXT_WIDTH, Report

EXIT_TRIAL_FAILED, EXIT_INTERRUPTED = 1, 130


def validate_file(path: Path) -> int:
    sweep = Sweep.from_file(path)
    report = Report()
    for trial in sweep.trials:
        settings = ", ".join(f"{key}={value}" for key, value in trial.resolved.items())
        report.add_section(trial.label, {"settings": settings, "compared on": trial.metric})
    print(f"{report}\n\n{path} is valid: {_format_size(sweep)}.")
    return 0


def run_file(
    path: Path, logdir: Path, scheduler: str | None, jobs: int | None, resume: bool
) -> int:
    sweep = Sweep.from_file(path)
    _print_status(f"Running {sweep.experiment.name}: {_format_size(sweep)}.")
    try:
        results = sweep.run(
            logdir, executor=scheduler, jobs=jobs, resume=resume, on_message=_print_status
        )
    except KeyboardInterrupt:
        _print_status(
            "Interrupted. Finished results are saved. To resume, run again without --fresh."
        )
        return EXIT_INTERRUPTED
    console = Console(highlight=False)
    console.width = console.width if console.is_terminal else TEXT_WIDTH
    console.print()
    console.print(build_summary_report(list(results.values())), crop=False)

    output_directory = str(results.folder)
    if Path(output_directory).is_relative_to(Path.cwd()):
        output_directory = os.path.join(os.curdir, os.path.relpath(output_directory))
    print(
        f"\nWrote {RESULTS_FILE}, {FIGURES_DIRECTORY}/ and {SETTINGS_FILE} in {output_directory}."
        " To see the charts, run:\n"
    )
    command = [_find_tensorboard_command(), "--logdir", output_directory, "--host", "127.0.0.1"]
    print(f"  {shlex.join(command)}\n")
    if any(result.status == "failed" for result in results.values()):
        _print_status(
            "Each failure's traceback is in its error.txt. Running again retries only those."
        )
        return EXIT_TRIAL_FAILED
    return 0


def _find_tensorboard_command() -> str:
    """Return the TensorBoard command, as a full path if this environment is not activated."""
    installed_path = shutil.which("tensorboard", path=sysconfig.get_path("scripts"))
    return (
        "tensorboard"
        if installed_path in (None, shutil.which("tensorboard"))
        else str(installed_path)
    )


def _format_size(sweep: Sweep) -> str:
    count, samples = len(sweep.trials), sweep.experiment.total_timesteps
    return f"{count:,} configuration{'s' * (count > 1)} of {samples:,} samples per run"


def _print_status(message: str) -> None:
    print(message, file=sys.stderr)
