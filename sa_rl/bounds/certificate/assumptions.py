"""What a certificate assumes before any sample, and the check of the samples against it."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sa_rl._util.types import Bools
from sa_rl._util.validation import (
    validate_integer,
    validate_range,
    validate_reward_range,
    validate_value_range,
)
from sa_rl.bounds.certificate.observed_returns import RETURN_TOLERANCE, Edges, check_returns
from sa_rl.bounds.certificate.optimistic_values import EmpiricalDistributions
from sa_rl.bounds.transition_counts import TransitionCounts
from sa_rl.mdp.model import FiniteMDP
from sa_rl.mdp.names import BY_INDEX, Names
from sa_rl.mdp.uncertainty import UncertaintySet
from sa_rl.sa.operator import NotApplicable


@dataclass(frozen=True, eq=False, kw_only=True)
class Assumptions:
    """The problem that is certified, and the facts about it that do not come from the samples.

    Attributes:
        legal: An (S, A) mask that includes every action that can be taken, so a state whose actions
            are not known yet allows them all.
        gamma: The discount.
        reward_range: Contains every reward that can occur. By default `value_range` implies one.
        value_range: Contains the discounted return of every trajectory from every state.
        continuing: Declares that no episode can terminate.
        horizon: The number of periods, or None for an infinite horizon.
        possible: An (S,) mask that includes every state that can be acted in, and is closed under
            transitions. None includes every state.
        uncertainty: If given, the values are the robust values over this set.
        model: An exact model. It supplies the loops of zero gain at gamma = 1 and the destinations
            of `uncertainty`, and `value_range` is checked against it.
        names: Labels for error messages.

    Raises:
        NotApplicable: If the ranges do not bound the values.
        ValueError: If an argument is out of range.
    """

    legal: Bools
    gamma: float
    reward_range: tuple[float, float] | None = None
    value_range: tuple[float, float] | None = None
    continuing: bool = False
    horizon: int | None = None
    possible: Bools | None = None
    uncertainty: UncertaintySet | None = None
    model: FiniteMDP | None = None
    names: Names = BY_INDEX

    def __post_init__(self) -> None:
        vars(self).update(
            legal=np.asarray(self.legal, dtype=bool),
            gamma=validate_range("gamma", self.gamma, 0, 1),
            value_range=validate_value_range(self.value_range),
        )
        if self.reward_range is not None:
            vars(self)["reward_range"] = validate_reward_range(self.reward_range)
        if self.horizon is not None:
            validate_integer("horizon", self.horizon)
        if self.gamma == 1 and self.uncertainty is not None:
            raise NotApplicable("A certificate of robust values requires gamma < 1, got gamma=1.0.")
        if self.gamma == 1 and self.horizon is None and self.value_range is None:
            raise NotApplicable(
                "A certificate requires gamma < 1, value_range= or horizon=, got gamma=1.0: "
                "without discounting, the reward range does not bound the value of an unobserved "
                "outcome."
            )
        if self.reward_range is None and self.value_range is None:
            raise NotApplicable(
                "Without a model, a certificate requires reward_range=(minimum, maximum) or "
                "value_range=(minimum, maximum), because samples cannot exclude a rare reward "
                "outside the observed range."
            )
        min_value, max_value = self.compute_value_limits()
        if min_value > max_value + RETURN_TOLERANCE * abs(max_value):
            raise ValueError(
                f"No return lies in value_range={self.value_range} if the rewards lie in "
                f"reward_range={self.reward_range}. Correct one of the two ranges."
            )

    @cached_property
    def usable(self) -> Bools:
        """The (S, A) mask of the legal actions of the `possible` states."""
        return self.legal if self.possible is None else self.legal & self.possible[:, None]

    @cached_property
    def destinations(self) -> Bools:
        """The (S + 1,) mask of the possible successors: the states, then termination."""
        return np.append(self.usable.any(axis=1), not self.continuing)

    @property
    def reward_limits(self) -> tuple[float, float]:
        """The declared `reward_range`, or else the one that `value_range` implies."""
        if self.reward_range is not None:
            return self.reward_range
        low, high = self.value_range or (-math.inf, math.inf)
        margin = RETURN_TOLERANCE * max(-low, high)
        return (
            low - max(self.gamma * high, 0.0) - margin,
            high - min(self.gamma * low, 0.0) + margin,
        )

    @property
    def return_limits(self) -> tuple[float, float]:
        """The bounds on a return: `value_range`, unless it omits an adversary's trajectories."""
        if self.value_range is None or self.uncertainty is not None:
            return -math.inf, math.inf
        return self.value_range

    def compute_value_limits(self, period: int = 0) -> tuple[float, float]:
        """Return the minimum and the maximum value that the ranges allow in `period`."""
        steps = math.inf if self.horizon is None else self.horizon - period
        weight = steps if self.gamma == 1 else (1 - self.gamma**steps) / (1 - self.gamma)
        low, high = self.reward_limits
        min_value, max_value = (reward * weight if reward else 0.0 for reward in (low, high))
        if not self.continuing:
            min_value, max_value = min(low, min_value), max(high, max_value)
        return max(min_value, self.return_limits[0]), min(max_value, self.return_limits[1])

    def negate_rewards(self) -> Assumptions:
        """Return the assumptions about the negated rewards, without the loops of `model`."""
        rewards, values = self.reward_range, self.value_range
        return replace(
            self,
            reward_range=rewards and (-rewards[1], -rewards[0]),
            value_range=values and (-values[1], -values[0]),
            model=None,
        )

    def build_distributions(self, counts: TransitionCounts) -> EmpiricalDistributions:
        """Return the empirical distributions of `counts`.

        Raises:
            NotApplicable: If a sample or the model contradicts an assumption.
            ValueError: If `legal` does not match the shape of `counts`.
        """
        shape = counts.n_states, counts.n_actions
        if self.legal.shape != shape or not self.legal.any():
            raise ValueError(
                f"legal must have shape {shape} and allow at least one action, got shape "
                f"{self.legal.shape} with {self.legal.sum()} legal actions."
            )
        distributions = EmpiricalDistributions.from_counts(counts)
        if self.value_range is not None:
            for source, edges in self._list_edges(distributions).items():
                check_returns(edges, self.gamma, self.horizon, self.value_range, self.names, source)
        self._check_samples(distributions)
        return distributions

    def _list_edges(self, distributions: EmpiricalDistributions) -> dict[str, Edges]:
        state_count, action_count = self.legal.shape
        states = distributions.expand_to_atoms(distributions.pairs // action_count)
        observed = Edges(state_count, states, distributions.reward, distributions.successor)
        edges = {"The observed transitions": observed}
        if (model := self.model) is not None:
            states = model.outcome_pair // action_count
            successors = np.where(model.terminated, state_count, model.next_state)
            rows = model.reachable[states] & (model.probability > 0)
            edges["The model's transitions"] = Edges(
                state_count, states[rows], model.reward[rows], successors[rows]
            )
        return edges

    def _check_samples(self, distributions: EmpiricalDistributions) -> None:
        (low, high), rewards = self.reward_limits, distributions.reward
        if (is_out_of_range := (rewards < low) | (rewards > high)).any():
            atom = int(is_out_of_range.argmax())
            pair = self._format_pair(distributions.expand_to_atoms(distributions.pairs)[atom])
            raise NotApplicable(
                f"Taking {pair} paid {rewards[atom]}, outside the declared reward_range "
                f"{(low, high)}. A certificate holds only for a range that contains every reward "
                "that can occur: declare a wider one."
            )
        if not (allowed := self.usable.flat[distributions.pairs]).all():
            raise NotApplicable(
                f"The samples take {self._format_pair(distributions.pairs[allowed.argmin()])}, "
                "which is marked illegal or unreachable by legal= or possible=."
            )
        if self.continuing and not self.destinations[distributions.successor].all():
            raise NotApplicable(
                "An episode terminated, but the task is declared or modeled as continuing "
                "(continuing=True). The samples must come from the environment that is being "
                "certified."
            )

    def _format_pair(self, pair: int) -> str:
        return self.names.format_pair(*divmod(int(pair), self.legal.shape[1]))
