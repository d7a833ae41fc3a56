"""Rollouts of a behavior policy whose table of weights changes between calls."""

from functools import lru_cache
from typing import Any

from sa_rl.engine.loop.rollouts import FixedRolloutCollector, compute_thresholds


class PlannedRolloutCollector(FixedRolloutCollector):
    """A collector that takes legal actions in proportion to weights. It learns in batches.

    The weights are not normalized, so the update must not read the probability of its action.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._is_open_loop = False

    def advance(self, n_steps: int) -> None:
        weights, legal = self._behavior, self._indexer.legal

        @lru_cache(2**16)
        def get_thresholds(state: int) -> list[float]:
            row = weights[state] * legal[state]
            return compute_thresholds((row / row.sum()).tobytes())

        self._get_thresholds = get_thresholds
        super().advance(n_steps)
