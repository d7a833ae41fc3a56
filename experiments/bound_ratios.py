"""Print the table in docs/which-bound.md: each bound divided by the measured error.

    python experiments/bound_ratios.py [--runs 16] [--steps 1e7] [--only TEXT] [--global-stepsize]

An agent class that `generate_cases` does not list gets a row at its defaults. With
--global-stepsize, the script prints the table of the mean-square and tail bounds instead.
"""

import argparse
import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import sa_rl
from sa_rl import agents
from sa_rl.agents.registry import get_named_agents
from sa_rl.bounds.forecast import get_forecast_caveat
from sa_rl.bounds.mean_square import lyapunov_suggestion
from sa_rl.bounds.tail import suggest_tail_stepsize
from sa_rl.sa.norms import compute_error_norm

DELTA = 0.05
NOT_APPLICABLE = "–"
FORECAST_STEPS = [10**8, 10**9, 10**11]
MAIN_PROBLEM = "10×3"


def generate_cases() -> Iterator[tuple[str, str, partial]]:
    """Yield the agent's label, the problem's label, and a factory that takes shared keywords."""
    problems = {
        MAIN_PROBLEM: sa_rl.envs.garnet(10, 3, 3, seed=1),
        "30×3": sa_rl.envs.garnet(30, 3, 3, seed=1),
        "FrozenLake": "FrozenLake-v1",
    }
    for gamma, label in [(0.9, "Q-learning"), (0.99, "Q-learning, γ = 0.99")]:
        for name, env in problems.items():
            yield label, name, partial(agents.QLearning, env, gamma=gamma)

    for name, shape in [("30×3", (30, 3)), ("FrozenLake", (16, 4))]:
        policy, *_ = build_policy_and_features(*shape)
        prediction = partial(partial, env=problems[name], gamma=0.9, policy=policy)
        yield "TD(0.8)", name, prediction(agents.TDLambda, lam=0.8)
        yield "Retrace", name, prediction(agents.Retrace)

    policy, by_state, by_pair = build_policy_and_features(10, 3)
    average = partial(partial, env=problems[MAIN_PROBLEM])
    control = partial(average, gamma=0.9)
    prediction = partial(control, policy=policy)
    contamination = sa_rl.Contamination(0.1)
    factories = {
        "Q-learning, Polyak": control(agents.QLearning, polyak=True),
        "Double Q-learning": control(agents.DoubleQLearning),
        "TD(0)": prediction(agents.NStepTD, n=1),
        "4-step TD": prediction(agents.NStepTD, n=4),
        "TD(0.8)": prediction(agents.TDLambda, lam=0.8),
        "SARSA": prediction(agents.SARSA),
        "Expected SARSA": prediction(agents.ExpectedSARSA),
        "Importance sampling": prediction(agents.ImportanceSampling),
        "Q^π(λ)": prediction(agents.QPiLambda),
        "Tree-Backup": prediction(agents.TreeBackup),
        "Retrace": prediction(agents.Retrace),
        "Q-trace": prediction(agents.QTrace),
        "V-trace": prediction(agents.VTrace),
        "Off-policy TD": prediction(agents.OffPolicyTD),
        "Linear TD(0)": prediction(agents.NStepTD, features=by_state),
        "Linear TD(0.8)": prediction(agents.TDLambda, features=by_state),
        "Linear Retrace": prediction(agents.Retrace, features=by_pair),
        "Linear Q-learning": control(agents.QLearning, features=by_pair),
        "Linear Q-learning, restarts": control(agents.QLearning, features=by_pair, restart=True),
        "GTD2": prediction(agents.GTD2, features=by_state),
        "TDC": prediction(agents.TDC, features=by_state),
        "Natural actor-critic": control(agents.NaturalActorCritic),
        "Robust Q-learning": control(agents.RobustQLearning, uncertainty=contamination),
        "Robust TD": prediction(agents.RobustTD, uncertainty=contamination),
        "Robust mirror descent": control(
            agents.RobustPolicyMirrorDescent, uncertainty=contamination
        ),
        "Federated TD(0), 4 agents": partial(build_federated_agent, prediction(agents.NStepTD)),
        "Federated Q-learning, 4 agents": partial(build_federated_agent, control(agents.QLearning)),
        "Federated robust Q-learning, 4 agents": partial(
            build_federated_agent, control(agents.RobustQLearning, uncertainty=contamination)
        ),
        "Synchronous Q-learning": average(agents.SynchronousQLearning),
        "RVI Q-learning": average(agents.RVIQLearning),
        "Average-reward TD(0.8)": average(agents.AverageTDLambda, policy=policy),
        "Robust average-reward TD": average(
            agents.RobustAverageTD, policy=policy, uncertainty=contamination
        ),
    }
    listed_classes = {agents.QLearning, *(factory.func for factory in factories.values())}
    for name, agent_class in get_named_agents().items():
        if agent_class not in listed_classes:
            bind_settings = control if agent_class.algorithm_type().control else prediction
            factories[name] = bind_settings(agent_class)
    for label, factory in factories.items():
        yield label, MAIN_PROBLEM, factory


def build_policy_and_features(n_states: int, n_actions: int) -> tuple[np.ndarray, ...]:
    """Return a policy that favors one action, and random features of states and of pairs."""
    random = np.random.default_rng(0)
    policy = 0.4 / n_actions + 0.6 * np.eye(n_actions)[random.integers(n_actions, size=n_states)]
    by_state, by_pair = random.normal(size=(n_states, 4)), random.normal(size=(policy.size, 6))
    by_state[:, 0] = by_pair[:, 0] = 1
    return policy, by_state, by_pair


def build_federated_agent(factory: partial, **keywords: object) -> agents.Agent:
    return sa_rl.Federated(factory(**keywords), n_agents=4)


def compute_root_mean_square(errors: np.ndarray) -> float:
    return math.sqrt(np.mean(errors**2))


def format_scientific(number: float) -> str:
    return f"{number:.0e}".replace("e+0", "e").replace("e+", "e")


def format_ratio(ratio: float) -> str:
    if ratio >= 10_000:
        return format_scientific(ratio)
    return f"{ratio:.2f}" if ratio < 2 else f"{ratio:.1f}" if ratio < 10 else f"{ratio:,.0f}"


def format_forecast_ratio(agent: agents.Agent) -> str:
    ratio = format_ratio(agent.forecast() / compute_root_mean_square(agent.errors()))
    caveat = get_forecast_caveat(agent.operator, agent.num_timesteps, agent.stepsize)
    return f"({ratio})" if caveat else ratio


def format_certificate_ratio(agent: agents.Agent) -> str:
    certificates = [agent.certify(DELTA, run=run) for run in range(agent.n_runs)]
    model, gamma, policy = agent.model, agent.gamma, agent.task.policy
    is_robust = "robust" in certificates[0].target
    uncertainty = agent.algorithm.uncertainty if is_robust else None
    if policy is None:
        exact = sa_rl.solve(model, gamma, uncertainty=uncertainty)
    else:
        exact = sa_rl.evaluate(model, policy, gamma, uncertainty=uncertainty)
    target = exact.q if agent.values.ndim == 2 else exact.v
    errors = [
        np.abs(values[certificate.seen] - target[certificate.seen]).max()
        for values, certificate in zip(agent.all_values, certificates, strict=True)
    ]
    ratio = format_ratio(np.median(np.divide([c.error for c in certificates], errors)))
    return ratio if certificates[0].informative else f"({ratio})"


def format_best_ratios(agent: agents.Agent) -> list[str]:
    """Format best bound / error now and at `FORECAST_STEPS`, and name the bounds that attain it."""
    best = agent.compute_best_bound([agent.num_timesteps, *FORECAST_STEPS], DELTA)
    if not best.applies:
        return [NOT_APPLICABLE] * (len(FORECAST_STEPS) + 2)
    errors = [compute_root_mean_square(agent.errors()), *agent.forecast(FORECAST_STEPS)]
    cells = []
    for index, ratio in enumerate(best.value / errors):
        text = "~" * (index > 0) + format_ratio(ratio) if math.isfinite(ratio) else "∞"
        cells.append(text if best.informative[index] else f"({text})")
    sources = dict.fromkeys(best.source[best.informative])
    return [*cells, ", ".join(sources) or NOT_APPLICABLE]


def format_drift_ratio(factory: partial, kind: str, runs: int, max_steps: int) -> str:
    """Format bound / error under the stepsize whose bound first reaches initial error / 10."""
    try:
        sampling = "iid" if kind == "tail" else None
        agent = factory(n_runs=runs, certified_runs=0, seed=0, sampling=sampling)
        if agent.get_bound_unavailable_reason():
            return NOT_APPLICABLE
        operator, start = agent.operator, agent.start
        initial_error = operator.compute_readout(start) - operator.compute_readout(operator.root)
        target = float(compute_error_norm(initial_error, operator.error_norm)) / 10
        search = (
            partial(suggest_tail_stepsize, delta=DELTA) if kind == "tail" else lyapunov_suggestion
        )
        if (suggestion := search(operator, target, start=start)) is None:
            return "never"
    except ValueError:
        return NOT_APPLICABLE
    agent, steps = agent.variant(stepsize=suggestion.stepsize), int(suggestion.steps)
    bound = agent.bounds(steps, DELTA)[kind].value
    if steps <= max_steps:
        ratio = format_ratio(
            bound / compute_root_mean_square(agent.learn(steps, log_at=[]).errors())
        )
    else:
        ratio = format_if_applicable(
            lambda agent: "~" + format_ratio(bound / agent.forecast(steps)), agent
        )
    return f"{ratio} at {format_scientific(steps)}"


def format_if_applicable(measure: Callable[[agents.Agent], str], agent: agents.Agent) -> str:
    try:
        return measure(agent)
    except sa_rl.NotApplicable:
        return NOT_APPLICABLE


def measure_row(factory: partial, runs: int, steps: int) -> list[str]:
    """Return the table cells from the "Error" column on."""
    agent = factory(n_runs=runs, certified_runs=runs, seed=0)
    agent.learn(steps, log_at=[], progress_bar=False)
    measures = (
        lambda agent: f"{compute_root_mean_square(agent.errors()):.2g}",
        format_forecast_ratio,
        format_certificate_ratio,
    )
    cells = [format_if_applicable(measure, agent) for measure in measures]
    return cells + format_best_ratios(agent)


def measure_drift_row(factory: partial, runs: int, steps: int) -> list[str]:
    return [format_drift_ratio(factory, kind, runs, steps) for kind in ("lyapunov", "tail")]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=16)
    parser.add_argument("--steps", type=lambda x: int(float(x)), default=10**7)
    parser.add_argument("--only", default="", help="keep the rows that start with this text")
    parser.add_argument("--global-stepsize", action="store_true", help="print the second table")
    options = parser.parse_args(arguments)
    best_columns = [f"Best, {format_scientific(k)}" for k in (options.steps, *FORECAST_STEPS)]
    columns, measure = ["Error", "Forecast", "Certificate", *best_columns, "Source"], measure_row
    if options.global_stepsize:
        columns, measure = ["Lyapunov", "Tail"], measure_drift_row
    print("| Agent | Problem |", " | ".join(columns), "|\n|" + "---|" * (len(columns) + 2))
    for label, problem, factory in generate_cases():
        if options.only in f"| {label} | {problem}":
            cells = measure(factory, options.runs, options.steps)
            print("|", " | ".join([label, problem, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
