"""Versioned `.npz` archives, written atomically and read without unpickling."""

import json
import os
import zipfile
import zlib
from collections.abc import Mapping
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sa_rl._util.atomic_files import open_atomic_binary

_HEADER_KEY = "sa_rl_header"
_READ_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    TokenError,
    EOFError,
    ValueError,
    RuntimeError,
    OSError,
    MemoryError,
)


class Archive(NamedTuple):
    """The contents of an archive, and the version of the format in which it was written."""

    metadata: dict[str, Any]
    arrays: dict[str, NDArray[Any]]
    version: int


def write_archive(
    path: str | os.PathLike[str],
    content_type: str,
    version: int,
    metadata: Mapping[str, Any],
    arrays: Mapping[str, Any],
) -> None:
    """Write an archive atomically.

    Args:
        path: The file to write. No suffix is appended.
        content_type: The noun, such as "model", that `read_archive` checks.
        version: The format version of that content type.
        metadata: JSON values, which may include NumPy scalars and arrays.
        arrays: The arrays, by name. Object arrays are rejected.
    """
    header = {"kind": content_type, "version": version, "metadata": metadata}
    header_bytes = json.dumps(header, default=_convert_numpy_value).encode()
    members = {_HEADER_KEY: np.frombuffer(header_bytes, dtype=np.uint8), **arrays}
    with open_atomic_binary(path) as file:
        np.savez(file, allow_pickle=False, **members)


def read_archive(path: str | os.PathLike[str], content_type: str, version: int = 1) -> Archive:
    """Read the archive of `content_type` at `path`, whose format must be at most `version`."""
    return unpack_archive(read_arrays(path), path, content_type, version)


def read_arrays(path: str | os.PathLike[str]) -> dict[str, NDArray[Any]]:
    """Return the arrays of the `.npz` file at `path`, verifying every checksum."""
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                names = [name for name in archive.namelist() if name.endswith(".npy")]
                return {name.removesuffix(".npy"): _read_member(archive, name) for name in names}
        except _READ_ERRORS as error:
            raise ValueError(
                f"{path} is truncated, damaged, or not an .npz file of plain arrays "
                f"({error}). Save or copy it again."
            ) from None


def is_archive(arrays: Mapping[str, Any]) -> bool:
    """Return whether `arrays`, the result of `read_arrays`, has the header of `write_archive`."""
    return _HEADER_KEY in arrays


def unpack_archive(
    arrays: Mapping[str, NDArray[Any]],
    path: str | os.PathLike[str],
    content_type: str,
    version: int,
) -> Archive:
    """Validate the header in `arrays`, and separate it from them. `path` is used in messages."""
    try:
        header = json.loads(arrays[_HEADER_KEY].tobytes())
        saved_type, saved_version = header["kind"], int(header["version"])
        metadata = dict(header["metadata"])
    except KeyError, TypeError, ValueError:
        raise ValueError(f"{path} is not a saved {content_type}: sa_rl did not write it.") from None
    if saved_type != content_type:
        raise ValueError(f"{path} holds a saved {saved_type}, expected a saved {content_type}.")
    if saved_version > version:
        raise ValueError(
            f"{path} has format version {saved_version}, but this release reads versions up to "
            f"{version}. Upgrade sa_rl."
        )
    contents = {name: array for name, array in arrays.items() if name != _HEADER_KEY}
    return Archive(metadata, contents, saved_version)


def _read_member(archive: zipfile.ZipFile, name: str) -> NDArray[Any]:
    with archive.open(name) as member:
        array = np.lib.format.read_array(member, allow_pickle=False)
        if member.read(1):  # zipfile verifies the checksum only at the end of the member.
            raise ValueError(f"{name} is longer than its header declares")
        return array


def _convert_numpy_value(value: Any) -> Any:
    # Other types are rejected: Pydantic would save a date or a set, which loads as another type.
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"A {type(value).__name__} cannot be saved as metadata.")
