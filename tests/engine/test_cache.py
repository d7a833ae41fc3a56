"""The disk cache of compiled code, and its key."""

import enum
import os
import subprocess
import sys
import time

import numba

from sa_rl._jit import compile_cached, disk_cache, kernel
from sa_rl._jit.cache_key import compute_cache_key

ALGORITHM = """
from dataclasses import dataclass
from typing import NamedTuple
from numba.core import event
import helper
import sa_rl
from sa_rl.agents import Agent, Algorithm, Rule
from sa_rl.engine import add, value

class Params(NamedTuple):
    scale: float

@sa_rl.kernel
def update(params, estimate, memory, step):
    add(estimate, step.pair, params.scale * helper.get_target() - value(estimate, step.pair))

@dataclass(frozen=True)
class Constant(Algorithm):
    def rule(self, task, estimate):
        return Rule(update, Params(1.0))

mdp = sa_rl.FiniteMDP.from_outcomes([0], [0], [1.0], [0], [1.0])
with event.install_recorder("numba:compile") as recorder:
    print(Agent(mdp, Constant(), stepsize=1).learn(1).values[0, 0], len(recorder.buffer))
"""
HELPER = "import sa_rl\n@sa_rl.kernel\ndef get_target():\n    return {}\n"


def test_new_process_loads_the_cached_loop_unless_a_kernel_was_edited(tmp_path):
    (tmp_path / "algorithm.py").write_text(ALGORITHM)
    variables = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}

    def run_script(target):
        """Return the learned value, and whether the process compiled anything."""
        (tmp_path / "helper.py").write_text(HELPER.format(target))
        command = [sys.executable, "-B", "algorithm.py"]
        output = subprocess.check_output(
            command, cwd=tmp_path, env=os.environ | variables, text=True
        )
        value, event_count = output.split()
        return float(value), int(event_count) > 0

    assert [run_script(target) for target in (1.0, 1.0, 2.0)] == [(1, True), (1, False), (2, True)]


def test_kernel_without_an_importable_module_is_not_cached():
    namespace = {"__name__": "missing_module"}
    exec("def get_constant(): return 3", namespace)
    get_constant = kernel(namespace["get_constant"])
    caller = compile_cached(lambda: get_constant())
    assert caller() == 3
    assert caller.stats.cache_path is None


def test_cache_key_depends_on_closures_globals_and_defaults():
    def compute_key(cell_value, global_value, default):
        namespace = {"offset": global_value}
        exec(f"def build_sum(cell): return lambda x={default}: x + cell + offset", namespace)
        return compute_cache_key(namespace["build_sum"](cell_value))

    assert compute_key(1, 1, 1) == compute_key(1, 1, 1)
    assert len({compute_key(*case) for case in [(1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2)]}) == 4


def test_cache_key_depends_on_enums_and_ufuncs():
    def compute_key(member_value, factor):
        constants = enum.IntEnum("Constants", {"A": member_value})
        scale = numba.vectorize(lambda x: factor * x)
        return compute_cache_key(lambda: scale(constants.A))

    assert compute_key(1, 1) == compute_key(1, 1)
    assert len({compute_key(1, 1), compute_key(2, 1), compute_key(1, 2)}) == 3


def test_saving_prunes_expired_entries_and_loading_renews_an_entry(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    functions = [compile_cached(lambda x, k=k: x + k) for k in (1, 2, 1, 3)]
    assert (functions[0](0), functions[1](0)) == (1, 2)
    expired_time = time.time() - disk_cache.MAX_UNUSED_SECONDS - 60
    for path in tmp_path.rglob("*.nbc"):
        os.utime(path, (expired_time, expired_time))
    assert (functions[2](0), functions[3](0)) == (1, 3)
    assert functions[2].stats.cache_hits
    names = {path.name.rpartition("-")[0] for path in tmp_path.rglob("*.nbc")}
    assert names == {functions[i].__qualname__.replace("<lambda>", "lambda") for i in (0, 3)}


def test_pruning_keeps_the_newest_entries_within_the_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_DIRECTORY_BYTES", 25)
    for age, name in enumerate(["new.nbc", "middle.nbc", "old.nbc", "old.nbi", "module.pyc"]):
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, (time.time() - age,) * 2)
    disk_cache.prune_directory(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"new.nbc", "middle.nbc", "module.pyc"}


def test_truncated_entry_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    first, second = (compile_cached(lambda: 3) for _ in range(2))
    assert first() == 3
    (path,) = tmp_path.rglob("*.nbc")
    path.write_bytes(path.read_bytes()[:100])
    assert second() == 3
    assert second.stats.cache_misses
