"""Logging and compiling on a full disk or a read-only file system."""

import errno
import os
import subprocess
import sys
from contextlib import contextmanager

import numba
import numpy as np
import pytest
from event_files import Events

from sa_rl._jit import compile_cached
from sa_rl.tracking.run_log import EVENTS_FILE, RunLog

# A directory below a regular file is unwritable even for root.
READ_ONLY_SCRIPT = """
import tempfile
tempfile.tempdir = "file/tmp"

from sa_rl._jit import compile_cached
from sa_rl.tracking.run_log import write_run

write_run("run", {"step": [1, 10], "error/true": [1.0, 0.1]})
print(compile_cached(lambda: 3)())
"""


@contextmanager
def limit_file_size(byte_count):
    resource = pytest.importorskip("resource")
    previous = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, previous[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous)


def make_history(step_count):
    steps = np.arange(1, step_count + 1)
    return {"step": steps, "value": steps / 2}


@pytest.mark.parametrize("free_bytes", [0, 5, 30, 100])
def test_events_are_complete_after_partial_writes(tmp_path, free_bytes):
    log = RunLog(tmp_path)
    log.write(make_history(2))
    for step_count in 10, 20:
        size = (tmp_path / EVENTS_FILE).stat().st_size
        with pytest.raises(OSError, match="too large"), limit_file_size(size + free_bytes):
            log.write(make_history(step_count))
    log.write(make_history(30))
    assert Events(tmp_path).scalars("value") == [(step, step / 2) for step in range(1, 31)]


def test_kernels_and_figures_need_no_writable_install_home_or_temporary_directory(tmp_path):
    for name in "file", "__pycache__":
        (tmp_path / name).touch()
    (tmp_path / "script.py").write_text(READ_ONLY_SCRIPT)
    overrides = ("NUMBA_CACHE", "XDG_", "MPLCONFIGDIR")
    variables = {key: value for key, value in os.environ.items() if not key.startswith(overrides)}
    variables["HOME"] = str(tmp_path / "file" / "home")
    command = [sys.executable, "script.py"]
    process = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert process.stdout == "3\n", process.stderr
    assert Events(tmp_path / "run").tags("images") == {"figure/error"}


def test_kernel_runs_and_leaves_no_file_when_the_cache_disk_is_full(tmp_path, monkeypatch):
    def raise_disk_full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(os, "fsync", raise_disk_full)

    def get_constant():
        return 3

    get_constant.__module__ = "sa_rl"  # Only functions of imported modules are cached.
    function = compile_cached(get_constant)
    assert function() == 3
    assert function.stats.cache_path.startswith(str(tmp_path))
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
