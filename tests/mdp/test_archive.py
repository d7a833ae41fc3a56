import numpy as np
import pytest

from sa_rl._util.archive import read_archive, write_archive


@pytest.fixture
def archive_path(tmp_path):
    path = tmp_path / "new directory" / "thing.npz"
    write_archive(path, "thing", 2, {"n": np.int64(3)}, {"x": np.arange(50.0)})
    return path


def test_archive_round_trips_metadata_and_arrays(archive_path):
    metadata, arrays, version = read_archive(archive_path, "thing", 3)
    assert (metadata, list(arrays), version) == ({"n": 3}, ["x"], 2)
    assert arrays["x"].tolist() == np.load(archive_path)["x"].tolist() == list(range(50))


def test_other_kind_or_newer_version_raises_value_error(archive_path):
    with pytest.raises(ValueError, match="holds a saved thing"):
        read_archive(archive_path, "model", 2)
    with pytest.raises(ValueError, match="Upgrade"):
        read_archive(archive_path, "thing", 1)


def test_truncated_archive_raises_value_error(archive_path):
    content = archive_path.read_bytes()
    for length in range(0, len(content), 13):
        archive_path.write_bytes(content[:length])
        with pytest.raises(ValueError, match="truncated"):
            read_archive(archive_path, "thing", 2)


def test_corrupted_value_raises_value_error(archive_path):
    archive_path.write_bytes(
        archive_path.read_bytes().replace(np.float64(7).tobytes(), np.float64(8).tobytes())
    )
    with pytest.raises(ValueError, match="damaged"):
        read_archive(archive_path, "thing", 2)


def test_foreign_or_pickled_file_raises_value_error(archive_path):
    np.savez(archive_path, x=np.ones(2))
    with pytest.raises(ValueError, match="sa_rl did not write it"):
        read_archive(archive_path, "thing")
    np.savez(archive_path, x=np.array([{}]))
    with pytest.raises(ValueError, match="Object arrays cannot be loaded"):
        read_archive(archive_path, "thing")


def test_failed_write_keeps_the_existing_file(archive_path):
    original_content = archive_path.read_bytes()
    with pytest.raises(ValueError, match="allow_pickle"):
        write_archive(archive_path, "thing", 2, {}, {"x": np.ones(9), "y": np.array([{}])})
    assert archive_path.read_bytes() == original_content
    assert list(archive_path.parent.iterdir()) == [archive_path]


def test_directory_path_raises_value_error(tmp_path):
    with pytest.raises(ValueError, match="is a directory or a device"):
        write_archive(tmp_path, "thing", 1, {}, {})
