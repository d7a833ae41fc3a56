"""Whole-program compilation, and its coexistence with a user's own Numba functions."""

import gc

import numba
import numpy as np
import pytest

from sa_rl._jit import compile_cached, kernel


@pytest.fixture(autouse=True)
def use_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))


def test_numba_function_can_call_a_kernel_that_has_no_machine_code_yet():
    @kernel
    def sum_range(stop):
        return np.arange(stop).sum()

    assert compile_cached(lambda stop: sum_range(stop))(5) == 10
    assert numba.njit(lambda stop: sum_range(stop) + 1)(5) == 11
    assert gc.isenabled()


def test_numba_function_that_a_kernel_compiled_remains_callable_from_python():
    double = numba.njit(lambda x: 2 * x)
    assert compile_cached(lambda x: double(x) + 1)(np.int64(3)) == 7
    assert double(np.int64(4)) == 8


def test_nested_kernel_prints_and_raises(capsys):
    @kernel
    def check_sign(x):
        print("checking", x)
        if x < 0:
            raise ValueError("x must not be negative, got", x)

    @kernel
    def check_pair(x, y):
        check_sign(x)
        check_sign(y)

    with pytest.raises(ValueError, match="must not be negative, got', -2"):
        compile_cached(lambda x, y: check_pair(x, y))(1, -2)
    assert capsys.readouterr().out == "checking 1\nchecking -2\n"
