import gc
import os

import pytest

# Test workers run in parallel, so each limits its linear algebra to one thread.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# Compilation allocates many objects, and garbage collection would take a fifth of its time.
gc.set_threshold(50_000)

_COMPILED_LOOP_TESTS = {"engine", "released", "test_reproducibility"}


@pytest.fixture(autouse=True)
def require_compiled_loop(request, monkeypatch):
    """Make the tests that concern the compiled loop use it even for short jobs."""
    if {request.path.parent.name, request.path.stem} & _COMPILED_LOOP_TESTS:
        monkeypatch.setattr("sa_rl.engine.loop.interpreter.MAX_PYTHON_STEPS", 0)
