"""Compare algorithms at equal numbers of samples, from Python or from an experiment file."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from sa_rl.experiment import provenance
from sa_rl.experiment.comparison import Comparison
from sa_rl.experiment.design import Experiment, read_experiment, validate_experiment
from sa_rl.experiment.execution import connect_dask_client, execute_trials, resolve_executor
from sa_rl.experiment.output_directory import open_output_directory
from sa_rl.experiment.result import Result
from sa_rl.experiment.trials import Trial, build_trials


def compare(
    algorithms: Mapping[str, Any] | Sequence[Any],
    total_timesteps: int,
    tensorboard_log: str | os.PathLike[str] | None = None,
    *,
    environments: Any = None,
    grid: Mapping[str, Any] | None = None,
    metric: str | None = None,
    measures: Mapping[str, Any] | None = None,
    log_at: ArrayLike | None = None,
    steps_per_agent: bool = False,
    name: str = "comparison",
    executor: Any = None,
    jobs: int | None = None,
    resume: bool = True,
    progress_bar: bool | None = None,
    **settings: Any,
) -> Comparison:
    """Train every algorithm for the same number of samples, and compare them on one metric.

    Args:
        algorithms: Untrained agents by name, which are trained in place. With `environments`, each
            entry is an agent's class or name, an `Algorithm`, or a dict with "agent", its settings
            and a "grid".
        total_timesteps: The number of samples in each run.
        tensorboard_log: The directory in which to create the output directory `name_N`.
        environments: An environment in any form that an agent accepts, a list of them, or a dict by
            name. A dict's entry may be a dict with "env", "options" and a "grid" of options.
        grid: Lists of values by setting. Every algorithm runs at every combination.
        metric: The tag to compare on. The default is the most informative shared metric.
        measures: Additional metrics by tag: True for a built-in metric, or a function that returns
            one number for each run of an agent.
        log_at: The sample counts at which to measure. The default is ten per decade.
        steps_per_agent: Whether each federated agent draws `total_timesteps` samples. By default
            they share that total.
        name: The name of the output directory.
        executor: A `concurrent.futures.Executor`, a Dask client or a Dask scheduler's address.
        jobs: The maximum number of concurrent configurations without an `executor`. The default is
            the number of cores.
        resume: Whether to continue an unfinished output directory of the same comparison.
        progress_bar: Whether to display a progress bar. By default it appears on a terminal.
        settings: Settings for every algorithm, such as `gamma`, `n_runs` and `seed`.

    Returns:
        The results by label. A configuration that fails or diverges is included, with a warning.

    Raises:
        ValueError: If a configuration is invalid. This is checked before any training.
        TypeError: If an entry of `algorithms` is not an agent and `environments` is None.
    """
    data = {"name": name, "total_timesteps": total_timesteps, "algorithms": algorithms}
    data |= {"environments": {} if environments is None else environments, "defaults": settings}
    data |= {"grid": grid or {}, "metric": metric, "measures": dict(measures or {})}
    experiment = validate_experiment(data | {"log_at": log_at, "steps_per_agent": steps_per_agent})
    sweep = Sweep(experiment, build_trials(experiment, Path.cwd()), {})
    comparison = sweep.run(
        tensorboard_log, executor=executor, jobs=jobs, resume=resume, progress_bar=progress_bar
    )
    for result in comparison.failures:
        warnings.warn(f"{result.label} {result.status}: {result.message}", stacklevel=2)
    return comparison


@dataclass(frozen=True)
class Sweep:
    """An experiment whose configurations have all been validated.

    Attributes:
        experiment: The experiment's definition.
        trials: One trial for each configuration.
        source: The experiment file's content by path, which is copied to the output directory.
    """

    experiment: Experiment
    trials: list[Trial]
    source: dict[str, bytes]

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Sweep:
        """Read an experiment file and validate each configuration.

        Args:
            path: The TOML file.

        Returns:
            The sweep, ready to run.

        Raises:
            ValueError: If the file or one of its configurations is invalid.
            OSError: If the file cannot be read.
        """
        file = Path(os.path.abspath(path))
        experiment = read_experiment(file)
        return cls(
            experiment, build_trials(experiment, file.parent), {str(file): file.read_bytes()}
        )

    def run(
        self,
        logdir: str | os.PathLike[str] | None = None,
        *,
        executor: Any = None,
        jobs: int | None = None,
        resume: bool = True,
        progress_bar: bool | None = None,
        on_message: Callable[[str], None] = lambda message: None,
    ) -> Comparison:
        """Run the configurations that have no saved result.

        Args:
            logdir: The directory in which to create the output directory. If None, nothing is
                written.
            executor: See `compare`.
            jobs: See `compare`.
            resume: See `compare`.
            progress_bar: See `compare`.
            on_message: A function that receives each status message.

        Returns:
            The results by label.

        Raises:
            ValueError: If the scheduler is unreachable, or `executor` cannot run an `Agent`
                instance.
        """
        output_directory, results = None, {}
        with ExitStack() as stack:
            if isinstance(executor, str):
                executor = stack.enter_context(connect_dask_client(executor))
                if not executor.nthreads():
                    on_message("The cluster has no workers yet. The trials wait for them.")
            executor = resolve_executor(executor, self.trials)
            if logdir is not None:
                record = provenance.build_record(self.experiment, self.trials)
                files = self.source | provenance.collect_input_files(self.trials)
                parent, name = Path(logdir).expanduser(), self.experiment.name
                output_directory = stack.enter_context(
                    open_output_directory(parent, name, record, files, resume)
                )
                results = output_directory.load_results()
                if results:
                    on_message(
                        f"Resuming {output_directory.path}: {len(results)} finished already."
                    )

            def store_result(result: Result) -> None:
                if output_directory is not None:
                    output_directory.write_result(result)
                results[result.label] = result
                on_message(f"[{len(results)}/{len(self.trials)}] {result.label}: {result.status}")

            pending_trials = [trial for trial in self.trials if trial.label not in results]
            execute_trials(pending_trials, store_result, executor, jobs, progress_bar)
            ordered_results = [results[trial.label] for trial in self.trials]
            if output_directory is not None:
                output_directory.write_summary(ordered_results)
        return Comparison(
            ordered_results, None if output_directory is None else output_directory.path
        )
