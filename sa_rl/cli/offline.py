"""`sa-rl evaluate` and `sa-rl improve`, which work on a dataset. Their imports are deferred."""

from itertools import compress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

Dataset = Annotated[
    str,
    Argument(metavar="DATASET", help="A CSV or Parquet file, or minari:ID for a local dataset."),
]
Baseline = Annotated[Path | None, Option(metavar="FILE", help="The baseline, as a policy CSV.")]
Gamma = Annotated[float, Option(help="The discount.")]
ValueRange = Annotated[
    tuple[float, float] | None, Option(metavar="MIN MAX", help="The limits on any return.")
]
RewardRange = Annotated[
    tuple[float, float] | None, Option(metavar="MIN MAX", help="The limits on any reward.")
]
Delta = Annotated[float, Option(help="The failure probability.")]
Start = Annotated[
    str | None, Option(metavar="STATE", help="The start state; by default as in the dataset.")
]
Json = Annotated[bool, Option("--json", help="Print JSON instead of text.")]


def evaluate(
    dataset: Dataset,
    policy: Annotated[
        Path, Option(metavar="FILE", help="A CSV file with the columns state,action[,probability].")
    ],
    baseline: Baseline = None,
    gamma: Gamma = 0.99,
    value_range: ValueRange = None,
    reward_range: RewardRange = None,
    delta: Delta = 0.05,
    start: Start = None,
    json: Json = False,
) -> None:
    """Estimate a policy's value from a dataset of transitions."""
    from sa_rl.cli.output import print_json
    from sa_rl.offline.evaluation import estimate_policy_value

    estimate = estimate_policy_value(
        _read_dataset(dataset),
        policy,
        baseline=baseline,
        gamma=gamma,
        value_range=value_range,
        reward_range=reward_range,
        delta=delta,
        start=start,
    )
    if json:
        print_json(estimate.to_dict())
    else:
        print(estimate)


def improve(
    dataset: Dataset,
    baseline: Baseline = None,
    output: Annotated[
        Path | None, Option(metavar="FILE", help="Write the improved policy to this new CSV file.")
    ] = None,
    gamma: Gamma = 0.99,
    value_range: ValueRange = None,
    reward_range: RewardRange = None,
    delta: Delta = 0.05,
    start: Start = None,
    refit: Annotated[bool, Option(help="Fit on all episodes after the assessment.")] = True,
    seed: Annotated[int, Option(min=0, help="The seed of the held-out split.")] = 0,
    json: Json = False,
) -> None:
    """Improve on the behavior policy where the dataset supports it."""
    from sa_rl.cli.output import print_json, validate_new_file
    from sa_rl.offline.improvement import improve_policy

    validate_new_file(output)
    result = improve_policy(
        _read_dataset(dataset),
        baseline,
        gamma=gamma,
        value_range=value_range,
        reward_range=reward_range,
        delta=delta,
        start=start,
        refit=refit,
        seed=seed,
    )
    table = result.policy_table
    if output is not None:
        table.to_csv(output)
    if json:
        changed_states = list(compress(table.state_labels, result.changed_states))
        print_json(
            {
                "policy": table.to_columns(),
                "changed_states": changed_states,
                "is_refitted": result.is_refitted,
                "improvement": result.improvement.to_dict(),
            }
        )
    else:
        print(result)
        print(f"Wrote {output}." if output else "To write the policy, pass --output FILE.")


def _read_dataset(name: str) -> Any:
    from sa_rl.mdp.transitions import Transitions

    if name.startswith("minari:"):
        return Transitions.from_minari(name.removeprefix("minari:"))
    is_parquet = Path(name).suffix.lower() in (".parquet", ".pq")
    return Transitions.from_parquet(name) if is_parquet else Transitions.from_csv(name)
