"""Counter-based random numbers (SplitMix64).

The bits of a step depend only on the learner's key and the step's index, so results do not depend
on the number of threads or on where training pauses.
"""

from typing import Any

import numpy as np

from sa_rl._jit import kernel

_GOLDEN_RATIO_INCREMENT = np.uint64(0x9E3779B97F4A7C15)


@kernel
def generate_bits(key: Any, counter: Any) -> Any:
    """Return the random bits at one index of a stream.

    Args:
        key: The uint64 that identifies the stream, such as `step.noise` or an earlier result.
        counter: The index in the stream. Use a different index for each random number.

    Returns:
        64 random bits, as a uint64.
    """
    bits = key + np.uint64(counter) * _GOLDEN_RATIO_INCREMENT
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@kernel
def draw_uniform(bits: Any) -> Any:
    """Convert random bits to a uniformly distributed float.

    Args:
        bits: 64 random bits, such as `step.noise`. Equal bits give equal results.

    Returns:
        A float in [0, 1).
    """
    return np.int64(bits >> np.uint64(11)) * 2.0**-53


@kernel
def draw_integer(bits: Any, stop: int) -> Any:
    """Convert random bits to a uniformly distributed integer.

    Args:
        bits: 64 random bits, such as `step.noise`. Equal bits give equal results.
        stop: The exclusive upper bound, which must be less than 2³².

    Returns:
        An integer in `range(stop)`.
    """
    return np.int64(((bits >> np.uint64(32)) * np.uint64(stop)) >> np.uint64(32))


def generate_stream_keys(seed: int, n_runs: int, n_agents: int) -> np.ndarray:
    """Return a key for each (run, agent). A key does not depend on `n_runs` or `n_agents`."""
    root_key = np.random.SeedSequence(seed).generate_state(1, np.uint64)
    run_keys = generate_bits(root_key, np.arange(n_runs, dtype=np.uint64))
    return np.asarray(generate_bits(run_keys[:, None], np.arange(n_agents, dtype=np.uint64)))
