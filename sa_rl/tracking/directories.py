"""Numbered run directories, so that a new run never overwrites or mixes with an earlier one."""

import os
import re
import tempfile
from pathlib import Path

MAX_NAME_BYTES = 120


def sanitize_name(name: str) -> str:
    """Return `name` as one non-hidden path component that needs no shell quoting.

    Distinct names may give the same result.
    """
    sanitized_name = (
        re.sub(r"[^\w=.,+-]+", "_", name).encode()[:MAX_NAME_BYTES].decode(errors="ignore")
    )
    # TensorBoard would read any file whose path contains "tfevents" as an event file.
    return sanitized_name.replace("tfevents", "tf_events").strip("._-") or "run"


def new_run_directory(parent: str | os.PathLike[str], name: str) -> Path:
    """Create the directory `parent/name_N`, where N exceeds every existing number.

    Concurrent processes get distinct directories.

    Args:
        parent: The parent directory, which is created if it does not exist.
        name: The run's name. Characters that are unsafe in a path are replaced.

    Returns:
        The absolute path of the new directory.

    Raises:
        OSError: If the directory cannot be created.
    """
    parent_directory, stem = Path(parent).expanduser().absolute(), sanitize_name(name)
    parent_directory.mkdir(parents=True, exist_ok=True)
    matches = (
        re.fullmatch(rf"{re.escape(stem)}_(\d+)", entry) for entry in os.listdir(parent_directory)
    )
    number = max((int(match[1]) for match in matches if match), default=0)
    while True:
        number += 1
        directory = parent_directory / f"{stem}_{number}"
        try:
            directory.mkdir()
        except FileExistsError:
            continue
        return directory


def ensure_matplotlib_cache(output_directory: Path) -> None:
    """Put matplotlib's cache in `output_directory` if no default location is writable.

    Importing matplotlib fails unless the home or the temporary directory is writable. Call this
    before the first import, which cannot be retried.
    """
    if os.environ.get("MPLCONFIGDIR") or os.access(os.path.expanduser("~"), os.W_OK):
        return
    try:
        tempfile.TemporaryFile().close()
    except OSError:
        os.environ["MPLCONFIGDIR"] = str(output_directory.absolute() / ".matplotlib")
