"""The disk cache of machine code, with one file for each function and signature.

Numba's own cache has an index for each function, which concurrent processes overwrite. Its key is
a pickle of the function's closure, which differs between processes if a script defines a kernel.
"""

import os
import pickle
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import CompileResultCacheImpl, NullCache
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

from sa_rl._jit.cache_key import compute_cache_key
from sa_rl._util.atomic_files import open_atomic_binary

MAX_UNUSED_SECONDS = 30 * 24 * 3600
MAX_DIRECTORY_BYTES = 256 * 2**20


class DiskCache(NullCache):
    """The cache of one function, in which an I/O error, such as a full disk, is a cache miss.

    Args:
        function: The function. Its `__qualname__` must contain its `compute_cache_key`.

    Raises:
        RuntimeError: If Numba finds no writable cache directory.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = function.__qualname__.replace("<lambda>", "lambda")
        self._serializer = CompileResultCacheImpl(function)
        self._source_hash = self._serializer.locator.get_source_stamp()
        self._directory = Path(self._serializer.locator.get_cache_path())

    @property
    def cache_path(self) -> str:
        return str(self._directory)

    def has_entry(self, argument_types: Any, codegen: Any) -> bool:
        """Return whether machine code for `argument_types` is stored."""
        return os.path.exists(self._get_path(argument_types, codegen))

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Return the compiled function for the argument types `sig`, or None."""
        path = self._get_path(sig, target_context.codegen())
        try:
            payload = pickle.loads(path.read_bytes())
        except OSError, EOFError, pickle.UnpicklingError:
            return None
        with suppress(OSError):
            os.utime(path)  # Pruning reads the modification time as the time of last use.
        # Machine code needs only the runtime. Numba would also import its entire compiler.
        rtsys.initialize(target_context)
        result = self._serializer.rebuild(target_context, payload)
        # Unpickling copies a named tuple class of `__main__`, and the copy is a different type.
        return result._replace(signature=result.signature.replace(args=tuple(sig)))

    def save_overload(self, sig: Any, cres: Any) -> None:
        """Store the compiled function `cres`, and prune the directory."""
        if not self._serializer.check_cachable(cres):
            return
        with suppress(OSError):
            with open_atomic_binary(self._get_path(sig, cres.codegen)) as file:
                file.write(dumps(self._serializer.reduce(cres)))
            prune_directory(self._directory)

    def _get_path(self, argument_types: Any, codegen: Any) -> Path:
        platform = sys.version, numba.__version__, codegen.magic_tuple()
        key = compute_cache_key(self._source_hash, platform, compute_signature_key(argument_types))
        return self._directory / f"{self._name}-{key}.nbc"


def prune_directory(directory: Path) -> None:
    """Delete entries unused for `MAX_UNUSED_SECONDS`, and the oldest beyond the size limit."""
    entries = []
    for path in directory.glob("*.nb[ci]"):  # Earlier versions also wrote .nbi index files.
        with suppress(OSError):  # Another process may have deleted the file.
            status = path.stat()
            entries.append((status.st_mtime, status.st_size, path))
    total_bytes, expiry_time = 0, time.time() - MAX_UNUSED_SECONDS
    for last_use_time, byte_count, path in sorted(entries, reverse=True):
        total_bytes += byte_count
        if last_use_time < expiry_time or total_bytes > MAX_DIRECTORY_BYTES:
            path.unlink(missing_ok=True)


def compute_signature_key(argument_types: tuple[Any, ...]) -> str:
    """Return a hash of a tuple of Numba types."""
    return compute_cache_key(str(argument_types), *_find_named_tuples(argument_types))


def _find_named_tuples(numba_types: Iterable[Any]) -> Iterator[type]:
    """Yield the named tuple classes, whose field names the text of a Numba type omits."""
    for numba_type in numba_types:
        if isinstance(numba_type, numba.types.BaseNamedTuple):
            yield numba_type.instance_class
        if isinstance(numba_type, numba.types.BaseTuple):
            yield from _find_named_tuples(numba_type)
