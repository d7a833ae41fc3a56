import io
import math
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from event_files import Events
from PIL import Image
from tensorboard.plugins.custom_scalar import layout_pb2
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

from sa_rl.tracking.directories import new_run_directory, sanitize_name
from sa_rl.tracking.history import read_csv
from sa_rl.tracking.progress import open_progress_bar
from sa_rl.tracking.report import Report
from sa_rl.tracking.run_log import RunLog, write_run

HISTORY = {
    "step": np.array([10, 100, 10**12]),
    "error/fixed_point": np.array([1.0, 0.1, 1 / 3]),
    "error/fixed_point_low": np.array([0.5, 0.05, 0.0]),
    "error/fixed_point_high": np.array([2.0, 0.2, 0.5]),
    "bound/lyapunov": np.array([1e100, np.inf, 10.0]),
    "forecast/error": np.array([1.0, 0.1, 0.3]),
    "certificate/error": np.array([np.nan, 2.0, 1.0]),
    "policy/return": np.array([-np.inf, -3.0, 2.0]),
}


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs") / "one"
    settings = {"gamma": 0.9, "n": np.int64(4), "on": True, "c": math.inf, "seed": 2**60 + 1}
    write_run(
        directory,
        HISTORY,
        hparams=settings,
        report=Report.from_sections({"Title": {"a": "b"}}),
        title="$x^$",
    )
    return directory


def test_events_omit_float32_overflow_and_keep_its_logarithm(run_directory):
    events = Events(run_directory)
    assert events.scalars("bound/lyapunov") == [(10**12, 10.0)]
    assert events.scalars("log10/bound/lyapunov") == [(10, 100.0), (10**12, 1.0)]
    assert events.scalars("certificate/error") == [(100, 2.0), (10**12, 1.0)]
    for tag in events.tags("scalars"):
        assert all(math.isfinite(value) for _, value in events.scalars(tag))


def test_csv_matches_history(run_directory):
    np.testing.assert_equal(read_csv(run_directory / "metrics.csv"), HISTORY)


def test_custom_chart_contains_one_error_for_each_run(run_directory):
    events = Events(run_directory)
    page = layout_pb2.Layout.FromString(events.get_series("custom_scalars__config__")[0][1].item())
    patterns = page.category[0].chart[0].multiline.tag
    charted_tags = {
        tag for tag in events.tags("scalars") if any(re.match(p, tag) for p in patterns)
    }
    assert charted_tags == {"0 overview/1 log10 error"}


def test_overview_has_logarithmic_axes_and_omits_uninformative_bounds(tmp_path):
    history = {
        "step": np.array([0, 10, 1000]),
        "error/true": np.array([1.0, 1.0, 0.01]),
        "bound/best": np.array([9.0, 9.0, 0.1]),
        "informative/best": np.array([0.0, 0.0, 1.0]),
    }
    write_run(tmp_path / "run", history, figure=False)
    events = Events(tmp_path / "run")
    errors = events.scalars("0 overview/1 log10 error")
    assert errors[:2] == [(10**6, 0.0), (3 * 10**6, -2.0)]
    assert {value for _, value in errors[2:]} == {-2.0}
    assert events.scalars("0 overview/2 log10 bound")[0] == (3 * 10**6, -1.0)
    first_tag = min(events.tags("scalars"))  # The order of the HParams columns.
    assert events.scalars(first_tag) == [(1000, pytest.approx(0.01))]


def test_events_contain_hparams_report_and_figure(run_directory):
    events = Events(run_directory)
    content = events.get_plugin_content("hparams", "_hparams_/session_start_info")
    values = parse_session_start_info_plugin_data(content).hparams
    assert (values["gamma"].number_value, values["n"].number_value) == (0.9, 4)
    assert values["on"].bool_value
    assert (values["c"].string_value, values["seed"].string_value) == ("inf", str(2**60 + 1))
    assert "Title" in events.card()
    width, height, png = events.get_series("figure/error")[0][1]
    assert Image.open(io.BytesIO(png)).size == (int(width), int(height))


def test_run_is_never_overwritten(run_directory):
    before = {path: path.read_bytes() for path in run_directory.iterdir()}
    with pytest.raises(FileExistsError, match="already contains a run"):
        write_run(run_directory, HISTORY)
    assert {path: path.read_bytes() for path in run_directory.iterdir()} == before


def test_incremental_writes_add_each_point_once_and_accept_new_columns(tmp_path):
    run_log = RunLog(tmp_path)
    run_log.write({"step": [1, 2], "a": [1.0, 2.0]})
    run_log.write({"step": [1, 2, 3], "a": [1.0, 2.0, 3.0], "late": [4.0, 5.0, 6.0]})
    assert Events(tmp_path).scalars("a") == [(1, 1), (2, 2), (3, 3)]
    assert Events(tmp_path).scalars("late") == [(1, 4), (2, 5), (3, 6)]
    assert read_csv(tmp_path / "metrics.csv")["late"].tolist() == [4, 5, 6]


@pytest.mark.parametrize("name", ["../up", "/abs", "a\\b:c", "", "..", "-rf", "é" * 400, "a\0\n"])
def test_sanitized_name_stays_inside_parent_directory(tmp_path, name):
    directory = new_run_directory(tmp_path, name)
    assert list(tmp_path.iterdir()) == [directory]
    assert directory.name[0] not in ".-"


def test_readable_names_are_kept():
    assert sanitize_name("n=4,λ=0.9") == "n=4,λ=0.9"


def test_concurrent_runs_get_distinct_increasing_numbers(tmp_path):
    (tmp_path / "q_7").mkdir()
    with ThreadPoolExecutor(8) as pool:
        names = list(pool.map(lambda _: new_run_directory(tmp_path, "q").name, range(40)))
    assert sorted(names) == sorted(f"q_{n}" for n in range(8, 48))


def test_progress_bar_shows_names_literally_and_nests(capsys):
    with (
        open_progress_bar(10, "[/bold] q", True) as advance,
        open_progress_bar(5, "inner", True) as inner,
    ):
        advance(10)
        inner(1)
    printed = capsys.readouterr()
    assert printed.out == ""
    assert "[/bold] q" in printed.err
    assert "100%" in printed.err
    assert "inner" not in printed.err


def test_without_a_terminal_the_bar_is_silent_and_rich_is_not_loaded():
    script = (
        "import sys; from sa_rl.tracking.progress import open_progress_bar\n"
        "with open_progress_bar(None, 'q') as advance: advance(1)\n"
        "print('rich' in sys.modules)"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.stdout, process.stderr) == ("False\n", "")
