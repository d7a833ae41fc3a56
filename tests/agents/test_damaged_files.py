"""A saved agent with an invalid index or counter is rejected before any kernel reads it."""

from pathlib import Path

import numpy as np
import pytest
from scipy import sparse

import sa_rl
from sa_rl.agents import Agent, NStepTD

AGENTS = Path(__file__).parents[1] / "released" / "0.3.0" / "agents"
COUNTS, RESERVE = "state/progress.counts", "state/progress.reserve"
ACTIVE = "state/estimate.trace.active"
LARGE = 10**9


def read_arrays(name):
    return dict(np.load(AGENTS / f"{name}.npz"))


def assert_load_rejects(arrays, directory, message):
    np.savez(directory / "damaged.npz", **arrays)
    with pytest.raises(ValueError, match=f"damaged.*{message}"):
        Agent.load(directory / "damaged.npz")


@pytest.mark.parametrize(
    ("name", "key", "index", "value", "message"),
    [
        ("window", COUNTS, 0, -1, "progress.counts"),
        ("window", COUNTS, 0, 2**63 - 1, "progress.counts"),
        ("window", COUNTS, 1, LARGE, "episode count"),
        ("window", COUNTS, 2, LARGE, "cursor state"),
        ("window", COUNTS, 2, -1, "cursor state"),
        ("window", COUNTS, 3, -1, "cursor step"),
        ("window", COUNTS, 4, LARGE, "cursor row"),
        ("federation", COUNTS, 2, 6, "cursor state"),
        ("registered-id", COUNTS, 3, 100, "cursor step"),
        ("iid-window", COUNTS, 3, 3, "cursor step"),
        ("iid-window", COUNTS, 4, 1, "cursor row"),
        ("synchronous", COUNTS, 4, 18, "cursor row"),
        ("window", "state/memory.extent", 0, LARGE, "window start"),
        ("window", "state/memory.extent", 0, -1, "window start"),
        ("window", "state/memory.extent", 1, 20, "window size"),
        ("actor-critic", "state/memory.critic.extent", 1, -1, "window size"),
        ("actor-critic", "state/memory.steps_in_round", 0, LARGE, "steps_in_round"),
        ("target-network", "state/memory.steps_in_round", 0, -1, "steps_in_round"),
        ("sparse-trace", ACTIVE, 0, LARGE, "active count"),
        ("sparse-trace", ACTIVE, 1, 260, "active"),
        ("sparse-trace", "state/estimate.trace.height", slice(None), 0, "height is not 0"),
        ("presample-buffer", RESERVE, (0, 0), LARGE, "reserve slot"),
        ("presample-buffer", RESERVE, (0, 0), 4000, "outcome of its row"),
        ("presample-buffer", RESERVE, (0, 1), 260, "reserve next state"),
        ("double-q", "state/memory.visits", 0, -1, "memory.visits"),
        ("polyak", "state/estimate.clock", 0, np.nan, "estimate.clock"),
        ("window", "drawn", 0, -1, "drawn"),
    ],
)
def test_out_of_range_value_raises_value_error(tmp_path, name, key, index, value, message):
    arrays = read_arrays(name)
    arrays[key][-1, -1][index] = value
    assert_load_rejects(arrays, tmp_path, message)


@pytest.mark.parametrize("field", ["state", "pair", "next_state"])
def test_out_of_range_step_in_window_raises_value_error(tmp_path, field):
    arrays = read_arrays("window")
    arrays["state/memory.steps"][field] = LARGE
    assert_load_rejects(arrays, tmp_path, f"steps.{field}")


def test_repeated_weight_on_trace_raises_value_error(tmp_path):
    arrays = read_arrays("sparse-trace")
    arrays[ACTIVE][..., 2] = arrays[ACTIVE][..., 1]
    assert_load_rejects(arrays, tmp_path, "distinct weights")


@pytest.mark.parametrize(
    ("replacements", "message"),
    [
        ({"masked_states": [-1], "masks": np.ones((1, 3), bool)}, "masked_states"),
        ({"masked_states": [0], "masks": np.ones((1, 2), bool)}, "masks must hold 3"),
        ({"drawn": np.ones((1, 1, 7), int)}, "drawn must have shape"),
    ],
)
def test_invalid_masks_and_outcome_counts_raise_value_error(tmp_path, replacements, message):
    assert_load_rejects(read_arrays("window") | replacements, tmp_path, message)


@pytest.mark.parametrize(("length", "message"), [(12, "sparse indices"), (13, "sparse indptr")])
def test_invalid_sparse_features_raise_value_error(tmp_path, length, message):
    features = sparse.eye_array(12, format="csr")
    NStepTD(sa_rl.envs.garnet(12, 3, 3), features=features).save(tmp_path / "agent.npz")
    arrays = dict(np.load(tmp_path / "agent.npz"))
    for key, array in arrays.items():
        if key.startswith("setting/") and array.dtype.kind == "i" and len(array) == length:
            array[1] = LARGE
    assert_load_rejects(arrays, tmp_path, message)
