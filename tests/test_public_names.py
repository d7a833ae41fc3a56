"""What editors, `help` and `mock.create_autospec` read of the public names."""

import inspect
from importlib import import_module

import pytest


@pytest.mark.parametrize("module", ["", ".agents", ".envs", ".operators", ".sa", ".experiment"])
def test_every_public_signature_can_be_read(module):
    """An annotation that names something imported only for type checking raises a NameError."""
    package = import_module(f"sa_rl{module}")
    names = [getattr(package, name) for name in package.__all__]
    methods = [
        method
        for kind in filter(inspect.isclass, names)
        for name, method in inspect.getmembers(kind, inspect.isfunction)
        if name == "__init__" or not name.startswith("_")
    ]
    signatures = [
        inspect.signature(each) for each in (*filter(inspect.isfunction, names), *methods)
    ]
    assert len(signatures) >= 5
