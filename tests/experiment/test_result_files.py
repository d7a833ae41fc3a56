from pathlib import Path

import pytest

from sa_rl._util.archive import read_archive, write_archive
from sa_rl.experiment import Result

RELEASED_RESULT = Path(__file__).parents[1] / "released/0.3.0/experiment/TD_n=3/result.npz"


def test_released_result_loads_with_its_norm():
    result = Result.load(RELEASED_RESULT)
    assert result.error_norm == result.norm() == "sup"


@pytest.mark.parametrize("norm", ["rms", "span"])
def test_format_1_norm_is_migrated_from_report_and_saved_as_data(tmp_path, norm):
    metadata, arrays, version = read_archive(RELEASED_RESULT, "result", 1)
    (rows,) = [rows for rows in metadata["card"].values() if "norm of the errors" in rows]
    rows["norm of the errors"] = norm
    write_archive(tmp_path / "old.npz", "result", version, metadata, arrays)

    result = Result.load(tmp_path / "old.npz")
    assert result.norm() == norm
    result.report_sections.clear()
    result.save(tmp_path / "new.npz")
    assert Result.load(tmp_path / "new.npz").norm() == norm
