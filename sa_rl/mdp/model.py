"""The finite MDP model, and its constructors from outcomes, arrays, functions and environments."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from numpy.typing import ArrayLike

from sa_rl.mdp.formats.functions import explore_outcomes
from sa_rl.mdp.formats.model_csv import write_model_csv
from sa_rl.mdp.formats.model_npz import write_model_npz
from sa_rl.mdp.formats.terminal_names import TerminalStates, validate_terminal_states
from sa_rl.mdp.model_arrays import ModelArrays
from sa_rl.mdp.outcomes import Labels, OutcomeColumns, build_model_fields


@dataclass(frozen=True, eq=False, repr=False)
class FiniteMDP(ModelArrays):
    """A finite MDP, stored as a sparse list of outcomes for each state-action pair.

    An outcome is (probability, next state, reward, terminated). A pair with no outcome is illegal.
    Every outcome has a positive probability, and is terminated if it leads to a state with no legal
    action.

    A model is immutable: it validates its arguments and stores read-only copies of them. Build one
    with a `from_` method, and derive a modified one with `dataclasses.replace`. The base class
    defines derived arrays such as `legal`, `terminal` and `mean_reward`.

    Attributes:
        n_states: The number of states, S.
        n_actions: The number of actions, A.
        offsets: S·A + 1 indices. The pair (s, a) has the index `pair = s * n_actions + a`, and its
            outcomes are at `offsets[pair]:offsets[pair + 1]`.
        probability: The probability of each outcome.
        next_state: The next state of each outcome, as int32.
        reward: The reward of each outcome.
        terminated: Whether each outcome terminates the episode.
        start: The distribution of an episode's first state.
        time_limit: The number of steps after which an episode is truncated, or None.
        state_labels: The user's label for each state. The default is its index.
        action_labels: The user's label for each action. The default is its index.
        estimated: Whether the model was estimated from samples, so that results are not exact.
        name: The title in reports and figures. The default gives the size.

    Raises:
        TypeError: If an array does not hold numbers.
        ValueError: If a shape, an index, a probability or a reward is invalid.
    """

    @classmethod
    def from_outcomes(
        cls,
        states: ArrayLike,
        actions: ArrayLike,
        probability: ArrayLike,
        next_state: ArrayLike,
        reward: ArrayLike,
        terminated: ArrayLike = False,
        *,
        n_states: int | None = None,
        n_actions: int | None = None,
        start: ArrayLike | None = None,
        time_limit: int | None = None,
        state_labels: Sequence[Hashable] = (),
        action_labels: Sequence[Hashable] = (),
        estimated: bool = False,
        absorbing_ends: bool = False,
        name: str = "",
    ) -> FiniteMDP:
        """Build a model from columns with one row per outcome, in any order.

        Rows that differ only in probability are merged. A scalar is broadcast to every row.

        Args:
            states: The state index of each outcome.
            actions: The action index of each outcome.
            probability: The probability of each outcome, given its state and action.
            next_state: The next state index of each outcome.
            reward: The reward of each outcome.
            terminated: Whether each outcome terminates the episode.
            n_states: The number of states. By default it is inferred from the labels or the
                indices.
            n_actions: The number of actions, with the same default.
            start: A state index or a distribution. The default is uniform over non-terminal states.
            time_limit: The number of steps after which an episode is truncated.
            state_labels: A unique label for each state.
            action_labels: A unique label for each action.
            estimated: Whether the probabilities were estimated from samples.
            absorbing_ends: Whether entering an absorbing state with zero reward terminates.
            name: The title in reports and figures.

        Returns:
            The model.

        Raises:
            ValueError: If an index, a probability, a reward, a label or `start` is invalid, or the
                model exceeds the size limits.
        """
        rows = OutcomeColumns.from_columns(
            states, actions, probability, next_state, reward, terminated
        )
        labels = Labels.from_columns(rows, n_states, n_actions, state_labels, action_labels)
        return cls(
            **build_model_fields(rows, labels, start, absorbing_ends),
            time_limit=time_limit,
            estimated=estimated,
            name=name,
        )

    @classmethod
    def from_arrays(
        cls,
        P: Any,
        R: Any,
        layout: Literal["sas", "ass"] | None = None,
        *,
        s_indices: ArrayLike | None = None,
        a_indices: ArrayLike | None = None,
        start: ArrayLike | None = None,
        time_limit: int | None = None,
        state_labels: Sequence[Hashable] = (),
        action_labels: Sequence[Hashable] = (),
        name: str = "",
    ) -> FiniteMDP:
        """Build a model from dense or SciPy sparse arrays.

        Entering an absorbing state with zero reward terminates the episode.

        Args:
            P: The transition probabilities, with three axes or with one row per pair.
            R: The rewards, of shape (S, A), (S,) or that of `P`. −inf marks an illegal action.
            layout: "sas" for QuantEcon's `P[s, a, s']`, or "ass" for pymdptoolbox's `P[a][s, s']`.
                By default it is inferred from the shape.
            s_indices: The state of each row, if `P` has one row per pair.
            a_indices: The action of each row, if `P` has one row per pair.
            start: A state index or a distribution. The default is uniform over non-terminal states.
            time_limit: The number of steps after which an episode is truncated.
            state_labels: A unique label for each state.
            action_labels: A unique label for each action.
            name: The title in reports and figures.

        Returns:
            The model.

        Raises:
            ValueError: If the layout is ambiguous, a shape or a value is invalid, or a legal action
                leads to a state whose rewards are all −inf.
        """
        from sa_rl.mdp.formats.arrays import read_array_outcomes  # SciPy is slow to import.

        return cls.from_outcomes(
            **read_array_outcomes(P, R, layout, s_indices, a_indices, state_labels, action_labels),
            start=start,
            time_limit=time_limit,
            state_labels=state_labels,
            action_labels=action_labels,
            absorbing_ends=True,
            name=name,
        )

    @classmethod
    def from_function(
        cls,
        outcomes: Callable[[Any, Any], Iterable[Sequence[Any]] | None],
        start: Hashable | list[Any] | Mapping[Any, float],
        actions: int | Iterable[Hashable] | Callable[[Any], Iterable[Hashable]],
        *,
        time_limit: int | None = None,
        max_states: int = 1_000_000,
        terminal_states: TerminalStates = None,
        name: str = "",
    ) -> FiniteMDP:
        """Build a model by exploring a transition function from the start states.

        States and actions are any hashable values. A state without outcomes is terminal.

        Args:
            outcomes: A function from (state, action) to tuples `(probability, next_state, reward[,
                terminated])`. It returns none for an illegal action.
            start: A state, a list of equally probable states, or a dict of probabilities.
            actions: An action count, a list of actions, or a function from a state to its actions.
            time_limit: The number of steps after which an episode is truncated.
            max_states: The maximum number of states to explore.
            terminal_states: A label or a list of labels. It confirms that these states are
                terminal, although their names nearly match those of other states.
            name: The title in reports and figures.

        Returns:
            The model, whose labels are the states and the actions.

        Raises:
            TypeError: If `outcomes` returns a malformed tuple.
            ValueError: If more than `max_states` states are reachable, the probabilities are
                invalid, or a terminal state appears to be a misspelling of another state.
        """
        mdp = cls.from_outcomes(
            **explore_outcomes(outcomes, start, actions, max_states, terminal_states),
            time_limit=time_limit,
            name=name,
        )
        validate_terminal_states(mdp, terminal_states)
        return mdp

    @classmethod
    def from_env(
        cls,
        env: Any,
        *,
        action_mask: Any = None,
        reset_options: Mapping[str, Any] | None = None,
        **make_kwargs: Any,
    ) -> FiniteMDP:
        """Return the model of a Gymnasium environment that has a transition table `P`.

        Args:
            env: An environment, its id, a factory, or a `P` dict without an environment.
            action_mask: The legal actions, in any form that an agent's `action_mask` accepts.
            reset_options: The `options` argument of `env.reset`.
            **make_kwargs: Arguments of `gymnasium.make`, or `start` and `time_limit` for a dict.

        Returns:
            The model, named after the environment.

        Raises:
            ValueError: If there is no table, or it disagrees with `step`, as under a wrapper that
                changes rewards.
        """
        environment = _open_environment(
            env, action_mask=action_mask, reset_options=reset_options, **make_kwargs
        )
        return replace(environment.require_model(), name=environment.name)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model atomically to a file that `load_mdp` reads.

        Args:
            path: The file, whose suffix `.npz` or `.csv` selects the format.

        Raises:
            ValueError: If the suffix is unknown, or CSV cannot distinguish the labels.
        """
        suffix = Path(path).suffix.lower()
        if suffix == ".npz":
            write_model_npz(self, path)
        elif suffix == ".csv":
            write_model_csv(self, path)
        else:
            raise ValueError(f"path must end in .npz or .csv to select the format, got {path}.")

    def __repr__(self) -> str:
        limit = f", time limit {self.time_limit}" if self.time_limit else ""
        return (
            f"FiniteMDP({self.n_states:,} states, {self.n_actions:,} actions, "
            f"{len(self.reward):,} outcomes{limit}{', estimated' if self.estimated else ''})"
        )


def _open_environment(env: Any, **options: Any) -> Any:
    """Return the `Environment` adapter of `env`. This is the package's only upward import."""
    from sa_rl.envs.adapters.environment import open_environment

    return open_environment(env, **options)
