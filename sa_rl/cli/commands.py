"""The commands and their options. Each imports its implementation lazily, to keep --help fast."""

from importlib.resources import files
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from sa_rl.cli import offline

QUICKSTART = Path(str(files("sa_rl.experiment") / "quickstart.toml"))

app = Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)

Env = Annotated[
    str,
    Argument(metavar="ENV", help="A Gymnasium id, module:id, a model file or file.py:Class."),
]
EnvOptions = Annotated[
    list[str] | None,
    Argument(metavar="KEY=VALUE", help="Its keyword arguments, as is_slippery=false."),
]
Model = Annotated[int | None, Option(help="Which model of a CSV file that holds several.")]
Gamma = Annotated[float | None, Option(help="The discount; 0.99 by default, or 1 with a horizon.")]
Json = Annotated[bool, Option("--json", help="Print JSON instead of text.")]
AgentName = Annotated[str, Option(help="An agent of sa_rl.agents, or file.py:Class.")]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="A setting of the agent, as n=4. May be repeated."),
]
Delta = Annotated[float, Option(help="The failure probability of high-probability bounds.")]


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"sa-rl {version('sa-rl')}")
        raise Exit


@app.callback()
def parse_global_options(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Reinforcement learning on finite MDPs, with error bounds. Start with: sa-rl run quickstart"""


@app.command()
def run(
    file: Annotated[str, Argument(metavar="FILE", help="An experiment file, or: quickstart")],
    logdir: Annotated[
        Path, Option(metavar="DIR", help="The parent of the output directory.")
    ] = Path("runs"),
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on the Dask cluster at this address.")
    ] = None,
    jobs: Annotated[
        int | None,
        Option(min=1, help="Maximum concurrent configurations; one per core by default."),
    ] = None,
    fresh: Annotated[bool, Option("--fresh", help="Do not resume an unfinished sweep.")] = False,
    check: Annotated[bool, Option("--check", help="Validate and list, but do not run.")] = False,
) -> int:
    """Run an experiment: compare algorithms and sweep grids."""
    path = QUICKSTART if file == "quickstart" and not Path(file).is_file() else Path(file)
    if not path.is_file():
        raise ValueError(
            f"The file {file} does not exist. To create an example, run: sa-rl quickstart"
        )
    if scheduler is not None and jobs is not None:
        raise ValueError(
            "--jobs applies to local threads and cannot be combined with --scheduler. "
            f"Got --jobs {jobs} and --scheduler {scheduler}."
        )
    from sa_rl.cli import running

    return (
        running.validate_file(path)
        if check
        else running.run_file(path, logdir, scheduler, jobs, not fresh)
    )


@app.command()
def quickstart(
    file: Annotated[Path, Argument(metavar="FILE")] = Path(QUICKSTART.name),
) -> None:
    """Write a copy of the quickstart experiment file for editing."""
    import shlex

    try:
        with file.open("xb") as output_file:
            output_file.write(QUICKSTART.read_bytes())
    except FileExistsError:
        raise ValueError(f"{file} already exists. Choose another file name.") from None
    print(f"Wrote {file}. Run it with: sa-rl run {shlex.quote(str(file))}")


@app.command()
def solve(
    env: Env,
    env_options: EnvOptions = None,
    gamma: Gamma = None,
    horizon: Annotated[
        int | None, Option(help="Count the rewards of this many steps, with a policy for each.")
    ] = None,
    average: Annotated[
        bool, Option("--average", help="Maximize the long-run reward per step.")
    ] = False,
    uncertainty: Annotated[
        str | None,
        Option(metavar="SET", help="Maximize the worst case, as in 'TotalVariation(0.1)'."),
    ] = None,
    model: Model = None,
    list_all_states: Annotated[
        bool, Option("--all", help="List every state, not only 50.")
    ] = False,
    output_path: Annotated[
        Path | None,
        Option("--output", metavar="FILE", help="Write the policy to this new CSV file."),
    ] = None,
    json: Json = False,
) -> None:
    """Find the exact optimal values and policy."""
    from sa_rl.cli import solving
    from sa_rl.cli.arguments import open_modeled_environment
    from sa_rl.cli.output import print_output, redirect_user_output, validate_new_file

    validate_new_file(output_path)
    with redirect_user_output():
        environment = open_modeled_environment(env, env_options, model)
        output = solving.compute_solution(environment, gamma, average, uncertainty, horizon)
    if output_path is not None:
        solving.write_policy(output, output_path)
    print_output(output, json, lambda: solving.build_report(output, list_all_states))


@app.command()
def analyze(
    env: Env,
    env_options: EnvOptions = None,
    gamma: Gamma = None,
    agent: AgentName = "QLearning",
    settings: Settings = None,
    steps: Annotated[
        list[float] | None,
        Option(help="A step count for the bounds; 1e4, 1e6, 1e8 by default. May be repeated."),
    ] = None,
    delta: Delta = 0.05,
    model: Model = None,
    json: Json = False,
) -> None:
    """Compute an agent's constants, bounds and forecast, without training."""
    from sa_rl.cli import analysis
    from sa_rl.cli.arguments import describe_environment, open_modeled_environment
    from sa_rl.cli.output import print_output, redirect_user_output

    with redirect_user_output():
        environment = open_modeled_environment(env, env_options, model)
        untrained_agent = analysis.build_untrained_agent(environment, agent, settings, gamma)
        output = analysis.analyze_agent(untrained_agent, steps or [1e4, 1e6, 1e8], delta)
    print_output(
        describe_environment(environment) | output, json, lambda: analysis.build_report(output)
    )


@app.command()
def plan(
    env: Env,
    env_options: EnvOptions = None,
    epsilon: Annotated[float, Option(help="The target error.")] = 0.01,
    gamma: Gamma = None,
    agent: AgentName = "QLearning",
    settings: Settings = None,
    delta: Delta = 0.05,
    model: Model = None,
    json: Json = False,
) -> None:
    """Compute the sample count and the stepsize that reach a target error."""
    from sa_rl.analysis import sample_complexity as planning
    from sa_rl.cli.analysis import build_untrained_agent
    from sa_rl.cli.arguments import describe_environment, open_modeled_environment
    from sa_rl.cli.output import print_output, redirect_user_output

    with redirect_user_output():
        environment = open_modeled_environment(env, env_options, model)
        untrained_agent = build_untrained_agent(environment, agent, settings, gamma)
        output = planning.plan(untrained_agent, epsilon=epsilon, delta=delta)
    description = describe_environment(environment)
    print_output(
        description | {"gamma": untrained_agent.gamma} | output.to_dict(), json, output.build_report
    )


app.command()(offline.evaluate)
app.command()(offline.improve)
