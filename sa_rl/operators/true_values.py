"""The true values of a task, which give an error to an algorithm that defines no operator."""

from functools import cached_property
from typing import Any

from sa_rl._util.types import Bools, Floats
from sa_rl.mdp.average import evaluate_average, solve_average
from sa_rl.mdp.chain import SamplingChain
from sa_rl.mdp.planning import evaluate, solve
from sa_rl.mdp.uncertainty import UncertaintySet
from sa_rl.operators.base import ChainOperator
from sa_rl.sa.operator import NotApplicable


class TrueValues(ChainOperator):
    """The readout and the true values of an operator, without its dynamics.

    Args:
        chain: The chain of samples.
        gamma: The discount, or None for the relative values of the average reward.
        per_pair: Whether the entries are state-action pairs rather than states.
        features: The feature matrix, or None for a table.
        policy: The evaluated policy, or None for the optimal values.
        uncertainty: The uncertainty set of a robust algorithm, or None.
    """

    def __init__(
        self,
        chain: SamplingChain,
        gamma: float | None,
        per_pair: bool,
        features: Any,
        policy: Floats | None,
        uncertainty: UncertaintySet | None,
    ) -> None:
        super().__init__(chain, 1.0 if gamma is None else gamma, per_pair, features)
        self.policy, self._uncertainty = policy, uncertainty
        self.error_norm = "span" if gamma is None else "sup"

    @cached_property
    def true_values(self) -> Floats:
        mdp, policy, uncertainty = self.mdp, self.policy, self._uncertainty
        if self.error_norm == "span":
            average = (
                solve_average(mdp, uncertainty=uncertainty)
                if policy is None
                else evaluate_average(mdp, policy, uncertainty=uncertainty)
            )
            return average.q.ravel() if self.per_pair else average.bias
        solution = (
            solve(mdp, self.gamma, uncertainty=uncertainty)
            if policy is None
            else evaluate(mdp, policy, self.gamma, uncertainty=uncertainty)
        )
        return solution.q.ravel() if self.per_pair else solution.v

    @property
    def bootstrapped_entries(self) -> Bools:
        raise NotApplicable("The algorithm defines no operator, so its targets are unknown.")

    def mean(self, x: Floats) -> Floats:
        raise NotApplicable("The algorithm defines no operator, so its mean update is unknown.")
