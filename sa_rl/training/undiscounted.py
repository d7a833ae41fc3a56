"""Learning at gamma = 1: deflation of zero-gain loops, and the check that the values exist."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from sa_rl._util.types import Bools, Floats, Ints
from sa_rl.engine.loop.learners import Learners
from sa_rl.engine.update.estimate import UPDATES, compute_reported_weights
from sa_rl.mdp.model import FiniteMDP
from sa_rl.mdp.solvers.loops import ZeroGainLoops
from sa_rl.mdp.solvers.undiscounted import compute_optimal_total_values, compute_total_values
from sa_rl.sa.operator import NotApplicable
from sa_rl.training.resolution import ResolvedConfig
from sa_rl.training.run_counts import RunCounts

_MIN_PAIR_COUNT = 100
_MAX_TRUNCATION_COUNT, _MAX_UNTERMINATED_STEP_COUNT = 1_000, 100_000
_REMEDY = (
    "A time limit does not end the sum, because truncation bootstraps. Use gamma < 1, horizon= or "
    "an average-reward agent."
)


class Deflation:
    """Keeps the action values of zero-gain loops at those of their best exits.

    The loops are the model's. Without a model, or on a dataset, they are those of the transitions
    that the run has observed.
    """

    def __init__(self, resolved: ResolvedConfig, learners: Learners, counts: RunCounts) -> None:
        self._resolved, self._learners, self._counts = resolved, learners, counts
        self._loops: dict[int | None, tuple[int, ZeroGainLoops | None]] = {}

    def adjust_run(self, run: int) -> None:
        """Deflate the estimate of each agent of `run`."""
        loops = self._find_loops(run)
        if loops is None or not len(loops.states):
            return
        legal, logged = self._resolved.indexer.legal, self._counts.dataset.action_mask
        legal = legal if logged is None else legal & logged
        for agent in range(self._learners.n_agents):
            estimate = self._learners.get_learner(run, agent).estimate
            weights = compute_reported_weights(estimate._replace(lag=None))  # Applies any trace.
            table = np.where(legal, weights.reshape(legal.shape), -np.inf)
            change = np.zeros(legal.shape)
            np.subtract(loops.deflate_values(table), table, out=change, where=legal)
            estimate.read[:] += change.ravel()
            if not estimate.in_place:
                estimate.write[:] += change.ravel()
            if estimate.lag is not None:
                estimate.lag[:] += change.ravel() * estimate.clock[UPDATES]

    def choose_actions(self, run: int, action_values: Floats) -> Ints:
        """Return the greedy actions for `action_values`, with ties broken toward termination."""
        loops = self._find_loops(run)
        return (
            action_values.argmax(axis=1) if loops is None else loops.choose_actions(action_values)
        )

    def _find_loops(self, run: int) -> ZeroGainLoops | None:
        model, counts = self._resolved.environment.model, self._counts
        is_empirical = model is None or counts.dataset.action_mask is not None
        key, version = (run, counts.get_counts(run).samples) if is_empirical else (None, 0)
        if key not in self._loops or self._loops[key][0] != version:
            loops = None
            if is_empirical:
                model = counts.build_empirical_model(run)
            elif model is not None:
                model = _restrict_to_states(model, model.reachable)
            if model is not None:
                with suppress(NotApplicable):  # Few samples can show a loop of positive gain.
                    loops = ZeroGainLoops.from_model(model)
            self._loops[key] = version, loops
        return self._loops[key][1]


def validate_model_values(resolved: ResolvedConfig) -> None:
    """Raise ValueError if the model shows that the start value is infinite at gamma = 1."""
    model = resolved.environment.model
    if model is not None and not _has_finite_value(
        resolved, _restrict_to_states(model, model.reachable)
    ):
        raise ValueError(
            f"With gamma=1 the values of {resolved.environment.name} are infinite: rewards can "
            f"accumulate forever in an episode that never terminates. {_REMEDY}"
        )


def validate_observed_values(resolved: ResolvedConfig, counts: RunCounts) -> None:
    """Raise ValueError if the samples so far imply infinite values at gamma = 1."""
    endings = counts.endings
    if not endings.has_reward:
        return
    never_terminates = not endings.termination_count and (
        endings.truncation_count >= _MAX_TRUNCATION_COUNT
        or endings.step_count >= _MAX_UNTERMINATED_STEP_COUNT
    )
    model = counts.build_empirical_model(0, _MIN_PAIR_COUNT) if counts.observed else None
    if never_terminates or (model is not None and not _has_finite_value(resolved, model)):
        raise ValueError(
            f"With gamma=1 the values of {resolved.environment.name} grow without bound: in "
            f"{endings.step_count:,} steps, {endings.termination_count:,} episodes terminated and "
            f"{endings.truncation_count:,} were truncated, and rewards accumulate in states from "
            f"which no termination was observed. {_REMEDY} If termination is only rare, call learn "
            "again: the agent has kept its state."
        )


def _has_finite_value(resolved: ResolvedConfig, model: FiniteMDP) -> bool:
    """Whether the value of the agent's policy, or the optimal one, is finite at the start."""
    policy = resolved.tasks[0].policy
    if policy is None:
        try:
            values = compute_optimal_total_values(model)[0]
        except NotApplicable:
            return False
    else:
        # An action that was never sampled may terminate, so its state counts as terminal.
        is_sampled = model.can_act & ~((policy > 0) & ~model.legal).any(axis=1)
        if not is_sampled.any():
            return True
        model = _restrict_to_states(model, is_sampled)
        values = compute_total_values(model, policy * model.legal)[0]
    is_finite = np.isfinite(values[(model.start > 0) & model.can_act])
    if model.estimated and policy is None:  # The start is unknown, and traps can be avoided.
        return bool(is_finite.any())
    return bool(is_finite.all())


def _restrict_to_states(model: FiniteMDP, is_kept: Bools) -> FiniteMDP:
    """Return `model` with every state outside `is_kept` made terminal."""
    if is_kept[model.can_act].all():
        return model
    rows = is_kept[model.outcome_pair // model.n_actions]
    pair_sizes = np.bincount(model.outcome_pair[rows], minlength=model.n_pairs)
    return replace(
        model,
        offsets=np.append(0, pair_sizes.cumsum()),
        probability=model.probability[rows],
        next_state=model.next_state[rows],
        reward=model.reward[rows],
        terminated=(model.terminated | ~is_kept[model.next_state])[rows],
    )
