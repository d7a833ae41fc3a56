import csv
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sa_rl.tracking.history import (
    COARSE_GRID,
    build_history,
    build_log_steps,
    convert_to_rows,
    read_csv,
    summarize_errors,
    summarize_values,
    validate_log_at,
    write_csv,
)

seeded = settings(derandomize=True, deadline=None, max_examples=60)


def test_grid_has_round_steps_and_ends_at_the_end():
    assert build_log_steps(90, 333) == [100, 125, 160, 200, 250, 320, 333]
    assert build_log_steps(0, 1000, COARSE_GRID) == [10, 20, 50, 100, 200, 500, 1000]
    assert build_log_steps(0, 3) == [3]
    assert build_log_steps(5, 5) == []


@seeded
@given(st.lists(st.integers(0, 10**12), min_size=3, max_size=3, unique=True))
def test_splitting_a_run_adds_only_the_step_of_the_split(steps):
    start, middle, end = sorted(steps)
    all_steps = build_log_steps(start, end)
    assert build_log_steps(start, middle) + build_log_steps(middle, end) == sorted(
        {*all_steps, middle}
    )
    assert set(build_log_steps(start, end, COARSE_GRID)) <= set(all_steps)


def test_summaries_report_center_and_band():
    assert summarize_errors("e", [3.0]) == {"e": 3.0}
    assert summarize_errors("e", [1.0, 7.0]) == pytest.approx({"e": 5, "e_low": 1, "e_high": 7})
    assert summarize_values("m", np.arange(100.0)[::-1]) == {"m": 49.5, "m_low": 10, "m_high": 89}
    assert summarize_errors("e", [1e300, 1e300])["e"] == pytest.approx(1e300)


@seeded
@given(st.dictionaries(st.integers(0, 2**62), st.floats(allow_nan=False), min_size=1))
def test_csv_round_trip_is_bitwise_exact(tmp_path_factory, values):
    path = tmp_path_factory.getbasetemp() / "bits.csv"
    rows = {step: {"a/b": value} for step, value in values.items()}
    write_csv(path, build_history(rows))
    assert convert_to_rows(read_csv(path)) == rows


def test_csv_writes_empty_cells_for_nan_and_escapes_formulas(tmp_path):
    write_csv(tmp_path / "m.csv", {"step": [1, 2], "=SUM(A1)": [math.nan, -2.5]})
    with open(tmp_path / "m.csv", newline="") as file:
        assert list(csv.reader(file)) == [["step", "'=SUM(A1)"], ["1", ""], ["2", "-2.5"]]
    assert [path.name for path in tmp_path.iterdir()] == ["m.csv"]


@pytest.mark.parametrize(
    ("history", "message"),
    [
        ({"a": [1.0]}, 'requires a "step"'),
        ({"step": [2, 1]}, "increasing"),
        ({"step": [1.5]}, "integers"),
        ({"step": [1, 2], "a": [1.0]}, "Fill in NaN"),
    ],
)
def test_malformed_history_raises_value_error(history, message):
    with pytest.raises(ValueError, match=message):
        convert_to_rows(history)


def test_log_at_is_rounded_sorted_and_checked():
    assert validate_log_at([1e3, 31.6, 0, 1000]) == [0, 32, 1000]
    assert validate_log_at({20, 10}) == validate_log_at(range(10, 30, 10)) == [10, 20]
    for invalid_value in ([-1], [math.nan], np.ones((2, 2))):
        with pytest.raises(ValueError, match="log_at"):
            validate_log_at(invalid_value)
    for invalid_value in (100, "often", "100"):
        with pytest.raises(TypeError, match="sequence"):
            validate_log_at(invalid_value)
