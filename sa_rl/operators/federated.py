"""The operator of federated agents, which run one update on separate chains and average."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np

from sa_rl._util.types import Bools, Floats, Ints
from sa_rl._util.validation import validate_choice, validate_integer
from sa_rl.mdp.chain import SamplingChain
from sa_rl.operators.federated_mixture import MixtureOperator
from sa_rl.sa.linearization import Linearization
from sa_rl.sa.operator import Drift, Federation, NotApplicable, Operator


def build_federated_operator(
    chains: Sequence[SamplingChain],
    build_operator: Callable[[SamplingChain], Operator],
    sync_every: int,
    averaging: str = "equal",
) -> Operator:
    """Return the operator of the agents' average. Only their joint coverage must be complete.

    Args:
        chains: The sampling chain of each agent.
        build_operator: A function that returns the operator of one agent on a chain.
        sync_every: The number of updates of each agent between two averages.
        averaging: "equal" or "importance".

    Raises:
        ValueError: If `chains` is empty, or its members differ in model or sampling mode.
    """
    sync_every = validate_integer("sync_every", sync_every)
    validate_choice("averaging", averaging, ["equal", "importance"])
    if not chains:
        raise ValueError("chains must contain at least one chain, got none.")
    if len(chains) == 1:
        return build_operator(chains[0])
    groups: dict[tuple[int, str, bytes], list[SamplingChain]] = {}
    for chain in chains:
        key = id(chain.mdp), chain.sampling, chain.behavior.tobytes()
        groups.setdefault(key, []).append(chain)
    if len({key[:2] for key in groups}) > 1:
        raise ValueError(
            "All chains of a federation must have the same model and sampling mode, got "
            f"{len({id(chain.mdp) for chain in chains})} distinct models and "
            f"sampling={sorted({chain.sampling for chain in chains})}."
        )
    distinct_chains = [group[0] for group in groups.values()]
    fractions = np.array([len(group) for group in groups.values()]) / len(chains)
    average = (
        build_operator(distinct_chains[0])
        if len(distinct_chains) == 1
        else MixtureOperator(distinct_chains, fractions, build_operator)
    )
    return FederatedOperator(average, len(chains), sync_every, averaging)


class FederatedOperator(Operator):
    """The operator of `n_agents` independent agents whose mean update is that of `average`.

    Steps are counted per agent, and the noise constants of `average` are those of one agent.
    """

    def __init__(
        self, average: Operator, n_agents: int, sync_every: int, averaging: str = "equal"
    ) -> None:
        self.average, self.n_agents = average, n_agents
        self.sync_every, self.averaging = sync_every, averaging
        self.error_norm = average.error_norm
        self.samples_per_update, self.update_lag = average.samples_per_update, average.update_lag
        self.updates_early = average.updates_early

    @cached_property
    def federation(self) -> Federation:  # type: ignore[override]
        disagreement = (
            self.average.disagreement if isinstance(self.average, MixtureOperator) else 0.0
        )
        return Federation(self.n_agents, self.sync_every, disagreement)

    @cached_property
    def drifts(self) -> tuple[Drift, ...]:
        if self.averaging != "equal":
            raise NotApplicable(
                f'The bound does not cover averaging="{self.averaging}", which weights each agent '
                'by its own visits. Use averaging="equal".'
            )
        if self.average.rounds:
            raise NotApplicable("The federated bound does not cover a target network.")
        return self.average.drifts

    @cached_property
    def linearization(self) -> Linearization:
        if self.averaging != "equal":
            raise NotApplicable(
                f'The instance bound requires averaging="equal", got "{self.averaging}".'
            )
        if isinstance(self.average, MixtureOperator):
            raise NotApplicable(
                "The instance bound requires all agents to share one behavior policy, but the "
                f"n_agents={self.n_agents} agents have different ones."
            )
        return self.average.linearization

    @cached_property
    def noise_covariance(self) -> Floats:
        return self.average.noise_covariance / self.n_agents

    @property
    def visits(self) -> None:  # type: ignore[override]
        raise NotApplicable(
            f"The visit bound applies to a single learner, got n_agents={self.n_agents}. Use the "
            "Lyapunov bound for a federation."
        )

    def constants(self) -> dict[str, float]:
        constants = dict(self.average.constants())
        with suppress(NotApplicable):
            constants["agents_disagreement"] = self.federation.disagreement
        return constants

    @property
    def dimension(self) -> int:
        return self.average.dimension

    @property
    def root(self) -> Floats:
        return self.average.root

    @property
    def root_error(self) -> float:  # type: ignore[override]
        return self.average.root_error

    def mean(self, x: Floats) -> Floats:
        return self.average.mean(x)

    def compute_readout(self, x: Floats) -> Floats:
        return self.average.compute_readout(x)

    def extract_coordinates(self, parameters: Floats) -> Floats:
        return self.average.extract_coordinates(parameters)

    @property
    def entries(self) -> Ints | None:
        return self.average.entries

    @property
    def fixed_point(self) -> Floats:
        return self.average.fixed_point

    @property
    def true_readout(self) -> Floats:
        return self.average.true_readout

    @property
    def unlearned_readouts(self) -> Bools | None:
        return self.average.unlearned_readouts

    @property
    def contraction_gap(self) -> float:
        return self.average.contraction_gap

    @property
    def value_range(self) -> tuple[float, float] | None:
        return self.average.value_range

    def box(self, start: Floats) -> tuple[float, float] | None:
        return self.average.box(start)

    @property
    def frequencies(self) -> Floats:
        return self.average.frequencies
