"""Load a class or function from a `file.py:Name` reference."""

import hashlib
import sys
import threading
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, Self

_IMPORT_LOCK = threading.RLock()


@dataclass(frozen=True)
class FileMember:
    """A class or function in a file. It stores the source, so workers need no shared disk."""

    path: Path
    source: bytes = field(repr=False)
    name: str

    @classmethod
    def from_reference(cls, reference: str) -> Self:
        """Read the file of a `file.py:Name` reference without executing it."""
        file, _, name = reference.rpartition(":")
        return cls(Path(file).resolve(), Path(file).read_bytes(), name)

    def load(self) -> Any:
        """Return the class or function. The file is executed once in each process."""
        members = vars(self._import_module())
        if not callable(members.get(self.name)):
            names = [
                name
                for name, member in members.items()
                if getattr(member, "__module__", None) == members["__name__"]
            ]
            raise ValueError(f"{self.path} has no class or function {self.name!r}. It has {names}.")
        return members[self.name]

    def __call__(self, **settings: Any) -> Any:
        return self.load()(**settings)

    def _import_module(self) -> ModuleType:
        # The hash prevents a file such as queue.py from shadowing the module of that name.
        name = f"{self.path.stem.replace('.', '_')}_{hashlib.sha256(self.source).hexdigest()[:16]}"
        with _IMPORT_LOCK:
            if name not in sys.modules:
                module = sys.modules[name] = ModuleType(name)
                module.__file__ = str(self.path)
                if str(self.path.parent) not in sys.path:
                    sys.path.append(str(self.path.parent))  # The file may import its siblings.
                try:
                    exec(compile(self.source, self.path, "exec"), vars(module))
                except BaseException:
                    del sys.modules[name]
                    raise
            return sys.modules[name]
