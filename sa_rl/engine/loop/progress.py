"""A learner's random key, counters and position in its source."""

from typing import NamedTuple

import numpy as np

from sa_rl._util.stored_keys import declare_stored_keys
from sa_rl._util.types import Floats, Ints

STEPS, EPISODES, CURSOR = 0, 1, 2  # Indices into `Progress.counts`. The cursor takes three.
RUNNING_RETURN, RETURN_SUM = range(2)  # Indices into `Progress.returns`.
NO_LIMIT = np.iinfo(np.int64).max


@declare_stored_keys(key="key", counts="counts", returns="returns", presample_buffer="reserve")
class Progress(NamedTuple):
    """The part of a learner's state that the loop maintains.

    Attributes:
        key: The key of the learner's random stream.
        counts: The number of steps, the number of finished episodes, and the source's cursor.
        returns: The undiscounted return of the current episode, and the sum over finished ones.
        episode_limit: The episode count at which the learner stops.
        presample_buffer: The buffer of `sa_rl.engine.sources.presample`, or None.
    """

    key: Ints
    counts: Ints
    returns: Floats
    episode_limit: Ints
    presample_buffer: np.ndarray | None


def create_progress(presample_buffer: np.ndarray | None = None) -> Progress:
    """Return the progress of a learner that has taken no step."""
    key, counts = np.zeros(1, np.uint64), np.zeros(5, np.int64)
    return Progress(key, counts, np.zeros(2), np.full(1, NO_LIMIT), presample_buffer)
