"""Sample an agent's individual updates while its estimate is held fixed."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sa_rl._util.types import Floats
from sa_rl.analysis.protocol import AnalyzableAgent
from sa_rl.engine.loop.simulation import Simulation, advance_uncompiled
from sa_rl.engine.sources.sampler import Source
from sa_rl.engine.update.estimate import UPDATES
from sa_rl.sa.operator import Operator
from sa_rl.training.runners.environment import build_model_source

TINY_STEPSIZE = 2.0**-30
"""A stepsize at which the estimate is nearly fixed, and an update has about six correct digits."""
_STEP_OFFSET = 2.0**60


@dataclass(frozen=True, eq=False)
class UpdateSamples:
    """The updates of many independent runs at one point.

    Attributes:
        x: The point, in the operator's coordinates.
        updates: The sum of the updates at each step, with shape (step, run, coordinate).
        counts: The number of updates, with shape (step, run). An n-step method makes none while
            its window fills, and several at the end of an episode.
    """

    x: Floats
    updates: Floats
    counts: Floats

    @cached_property
    def _taper(self) -> Floats:
        # A Hann window removes the bias from the start state and from an incomplete last cycle.
        return np.hanning(len(self.updates) + 2)[1:-1]

    def estimate_mean(self, values: Floats) -> tuple[Floats, Floats]:
        """Return the stationary mean of `values` per update, and its standard error."""
        sums, totals = np.tensordot(self._taper, values, 1), self._taper @ self.counts
        mean = sums.sum(axis=0) / totals.sum()
        deviation = (sums - np.multiply.outer(totals, mean)).std(axis=0)
        return mean, deviation / totals.mean() / np.sqrt(len(totals))

    @cached_property
    def scaled_sums(self) -> Floats:
        """Scaled update sums (run, coordinate), with the long-run covariance at a root."""
        return np.tensordot(self._taper, self.updates, 1) / np.linalg.norm(self._taper)


def build_frozen_agent(
    agent: AnalyzableAgent, operator: Operator, x: Floats, n_runs: int, seed: int
) -> AnalyzableAgent:
    """Build a variant of `agent` that starts at `x` and whose estimate barely changes."""
    representation = agent.resolved.representation
    initial = np.zeros(representation.weight_count)
    indices = np.arange(len(x)) if operator.entries is None else operator.entries
    # Further coordinates, such as a gain, start where the algorithm puts them.
    initial[indices[indices < len(initial)]] = x[indices < len(initial)]
    # The stepsize is effectively constant, but keeps its type so that the compiled loop is reused.
    stepsize = replace(
        agent.stepsize, a=TINY_STEPSIZE * _STEP_OFFSET**agent.stepsize.z, h=_STEP_OFFSET
    )
    return agent.variant(
        initial=initial if agent.task.linear else initial.reshape(representation.table_shape),
        stepsize=stepsize,
        polyak=False,
        n_runs=n_runs,
        certified_runs=1,
        seed=seed,
        tensorboard_log=None,
    )


def sample_updates(agent: AnalyzableAgent, operator: Operator, length: int) -> UpdateSamples:
    """Sample the next `length` updates of an agent from `build_frozen_agent`."""
    simulation = Simulation(agent.run_state.learners, [_build_source(agent)], has_short_calls=True)
    clock = agent.run_state.learners.state.estimate.clock[:, 0, UPDATES]
    coordinates, update_counts = [operator.extract_coordinates(copy_weights(agent))], [clock.copy()]
    steps = agent.resolved.steps_per_update
    for _ in range(length):
        simulation.advance(steps, threads=1)
        coordinates.append(operator.extract_coordinates(copy_weights(agent)))
        update_counts.append(clock.copy())
    return UpdateSamples(
        coordinates[0][0],
        np.diff(coordinates, axis=0) / TINY_STEPSIZE,
        np.diff(update_counts, axis=0),
    )


def advance_agent(agent: AnalyzableAgent, n_steps: int, compiled: bool) -> None:
    """Advance the first run by `n_steps`. Unless `compiled`, a bad index raises IndexError."""
    source = _build_source(agent)
    if compiled:
        Simulation(agent.run_state.learners, [source]).advance(n_steps, threads=1)
    else:
        advance_uncompiled(agent.run_state.learners, source, n_steps)


def copy_weights(agent: AnalyzableAgent) -> Floats:
    """Return a copy of the weights of each run."""
    state = agent.run_state.learners.state
    return np.array(agent.algorithm.get_weights(state.estimate, state.memory)[:, 0])


def _build_source(agent: AnalyzableAgent) -> Source:
    model = agent.resolved.environment.require_model()
    return build_model_source(agent.resolved, model, agent.task, agent.resolved.rules[0])
