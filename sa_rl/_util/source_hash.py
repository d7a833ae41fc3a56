"""Identification of the installed source code, to detect workers that run different code."""

import hashlib
from importlib.metadata import version
from pathlib import Path


def hash_source(package_directory: Path) -> str:
    """Return the SHA-256 of the Python files in `package_directory`, ignoring line endings."""
    digest = hashlib.sha256()
    names = (path.relative_to(package_directory) for path in package_directory.rglob("*.py"))
    for name in sorted(name.as_posix() for name in names):
        content = (package_directory / name).read_bytes().replace(b"\r\n", b"\n")
        digest.update(b"\0".join([name.encode(), content, b""]))
    return digest.hexdigest()


# Computed at import, so that it describes the loaded code even if the files are edited later.
SOURCE_DIGEST = hash_source(Path(__file__).parents[1])
BUILD_ID = f"{version('sa-rl')} (source {SOURCE_DIGEST[:12]})"


def check_worker_build(client_build_id: str) -> None:
    """Check, on a worker, that it runs the same code as the client.

    Args:
        client_build_id: The client's `BUILD_ID`.

    Raises:
        RuntimeError: If the version or the source code differs.
    """
    if client_build_id != BUILD_ID:
        raise RuntimeError(
            f"The worker runs sa-rl {BUILD_ID}, but the client runs {client_build_id}. Install "
            "the same source code on both, then restart the workers and the client."
        )
