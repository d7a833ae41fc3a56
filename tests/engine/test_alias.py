"""The probabilities that alias tables store and sample."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from sa_rl.engine.sources.alias import build_alias_table, draw_slot

ROWS = st.lists(st.sampled_from([0.0, 1e-7, 0.1, 1 / 3, 1.0, 250.0]), min_size=1, max_size=9)


def compute_sampling_probabilities(table, row, item_count):
    """Locate by bisection the inputs at which `draw_slot` changes its result in each column."""
    width = int(table.offsets[row + 1] - table.offsets[row])
    input_counts = [0] * item_count
    for column in range(width):
        first, stop = (-(-index * 2**32 // width) for index in (column, column + 1))
        high_count = stop - first

        def draw_item(rank, first=first, high_count=high_count):
            low_bits, offset = divmod(rank, high_count)
            return draw_slot(table, row, np.uint64((first + offset) << 32 | low_bits))[1]

        input_count = high_count * 2**32
        lower, upper = draw_item(0), draw_item(input_count - 1)
        boundary = 0
        for bit in reversed(range(64)):
            if boundary + 2**bit <= input_count and draw_item(boundary + 2**bit - 1) == lower:
                boundary += 2**bit
        input_counts[lower] += boundary
        input_counts[upper] += input_count - boundary
    return [Fraction(count, 2**64) for count in input_counts]


@pytest.mark.parametrize(
    "rows",
    [
        [[5e-11, 1 - 5e-11]],
        [[0.3, 0.0, 3e-10, 1e-17, 0.7]],
        [[1e-12, 1.0], [1.0], stats.poisson.pmf(np.arange(30), 2.0).tolist()],
    ],
    ids=["two outcomes", "zero and tiny probabilities", "rows of different widths"],
)
def test_tiny_probabilities_are_sampled_with_small_relative_error(rows):
    offsets = np.cumsum([0, *map(len, rows)])
    table = build_alias_table(offsets, np.concatenate(rows))
    for row, weights in enumerate(rows):
        actual = compute_sampling_probabilities(table, row, offsets[-1])
        actual = np.array(actual[offsets[row] : offsets[row + 1]], float)
        expected = np.array(weights) / sum(weights)
        np.testing.assert_allclose(actual, expected, rtol=len(weights) * 2**-32, atol=2**-63)
        assert not actual[expected == 0].any()


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(ROWS.filter(any), min_size=1, max_size=5))
def test_thresholds_store_each_probability_to_32_bit_resolution(rows):
    offsets = np.cumsum([0, *map(len, rows)])
    table = build_alias_table(offsets, np.concatenate(rows))
    actual = np.zeros(offsets[-1])
    for row in range(len(rows)):
        slots = np.arange(table.offsets[row], table.offsets[row + 1])
        thresholds = table.cells["threshold"][slots] / 2**32
        np.add.at(actual, table.items[slots], thresholds / len(slots))
        np.add.at(actual, table.items[table.cells["alias"][slots]], (1 - thresholds) / len(slots))
    expected = np.concatenate([np.array(row) / sum(row) for row in rows])
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2**-31)
    assert not actual[expected == 0].any()
