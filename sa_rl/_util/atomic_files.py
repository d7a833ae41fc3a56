"""Atomic file writes: a reader sees either the previous file or the complete new one."""

import io
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO


@contextmanager
def open_atomic_binary(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` if the `with` block raises no exception."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f"{path} is a directory or a device. Pass the path of a regular file.")
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with temporary_path.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            temporary_path.chmod(target.stat().st_mode)
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def open_atomic_text(path: str | os.PathLike[str]) -> Iterator[TextIO]:
    """Open `path` for an atomic write of UTF-8 text, without newline translation."""
    with open_atomic_binary(path) as file:
        text_file = io.TextIOWrapper(file, encoding="utf-8", newline="")
        try:
            yield text_file
        finally:
            text_file.detach()
