"""The input files of a configuration. They are pickled with it, so workers need no shared disk."""

import os
import secrets
import sys
import tempfile
import threading
from functools import cache
from pathlib import Path
from typing import Any

from sa_rl.envs.adapters.file_members import FileMember

_unpack_lock = threading.Lock()


class InputFiles:
    """Reads files relative to `base` and caches their content, which an unpickled copy uses."""

    def __init__(self, base: Path) -> None:
        self.base = Path(os.path.abspath(base))
        self.files: dict[str, bytes] = {}
        self._experiment_id, self._is_unpickled = secrets.token_hex(8), False

    def read_file(self, file_name: str | os.PathLike[str]) -> bytes:
        """Return the content of `file_name`, cached so that a later edit cannot affect a sweep."""
        path = self._get_absolute_path(file_name)
        if str(path) not in self.files:
            if not path.is_file():
                raise ValueError(
                    f"The file {path} does not exist. Paths are relative to {self.base}."
                )
            self.files[str(path)] = path.read_bytes()
        return self.files[str(path)]

    def resolve_path(self, file_name: str | os.PathLike[str]) -> Path:
        """Return the path at which this process can open `file_name`."""
        self.read_file(file_name)
        path = self._get_absolute_path(file_name)
        if self._is_unpickled:
            with _unpack_lock:
                return _unpack_files(self._experiment_id, self.files) / path.relative_to(
                    path.anchor
                )
        return path

    def get_member(self, reference: str) -> FileMember:
        """Return the class or function that `reference`, of the form `file.py:Name`, refers to."""
        file, _, name = reference.rpartition(":")
        return FileMember(self.resolve_path(file), self.read_file(file), name)

    def copy(self) -> InputFiles:
        """Return a copy, to which one configuration can add files independently."""
        duplicate = InputFiles(self.base)
        duplicate.files, duplicate._experiment_id = dict(self.files), self._experiment_id
        return duplicate

    def _get_absolute_path(self, file_name: str | os.PathLike[str]) -> Path:
        return Path(os.path.normpath(self.base / file_name))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_is_unpickled": True}


def is_code_reference(value: object) -> bool:
    """Return whether `value` has the form `file.py:Name`."""
    return isinstance(value, str) and value.rpartition(":")[0].endswith(".py")


def write_files(files: dict[str, bytes], directory: Path, root: str | None = None) -> None:
    """Write `files` into `directory`, keeping their paths relative to `root`."""
    for name, content in files.items():
        destination = directory / Path(name).relative_to(root or Path(name).anchor)
        # A full disk leaves a truncated file, which must be written again.
        if not destination.exists() or destination.stat().st_size < len(content):
            destination.parent.mkdir(parents=True, exist_ok=True)
            destination.write_bytes(content)


@cache
def _get_temporary_directory() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="sa-rl-inputs-")


def _unpack_files(experiment_id: str, files: dict[str, bytes]) -> Path:
    temporary_root = _get_temporary_directory().name
    directory = Path(temporary_root, experiment_id)

    def is_from_other_experiment(path: object) -> bool:
        return str(path).startswith(temporary_root) and not str(path).startswith(str(directory))

    write_files(files, directory)
    # A worker outlives experiments, so an earlier experiment's modules must be unloaded.
    sys.path[:] = [entry for entry in sys.path if not is_from_other_experiment(entry)]
    for name, module in list(sys.modules.items()):
        if is_from_other_experiment(getattr(module, "__dict__", {}).get("__file__")):
            del sys.modules[name]
    return directory
