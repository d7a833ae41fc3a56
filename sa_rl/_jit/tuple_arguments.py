"""A calling convention that passes each of the package's named tuples as one LLVM value.

Numba passes a tuple as its scalar members, of which a learner has over a hundred. Unpacking and
repacking them at every call of a kernel would be half of the code to compile. Inlining removes the
calls, so the machine code is the same. Other programs' tuples keep Numba's convention.
"""

from typing import Any

from numba import types
from numba.core.datamodel import default_manager, models


class _AggregateModel(models.TupleModel):
    """The representation of a tuple that is not unpacked as an argument or as a result."""

    def get_argument_type(self) -> Any:
        return self.get_value_type()

    def as_argument(self, builder: Any, value: Any) -> Any:
        return value

    get_return_type = get_argument_type
    from_argument = as_return = from_return = as_argument


def _contains_package_tuple(numba_type: Any) -> bool:
    if not isinstance(numba_type, types.BaseTuple):
        return False
    module_name = getattr(numba_type, "instance_class", tuple).__module__
    return module_name.startswith("sa_rl.") or any(map(_contains_package_tuple, numba_type))


def _create_model(manager: Any, tuple_type: Any) -> Any:
    model_class = _AggregateModel if _contains_package_tuple(tuple_type) else models.TupleModel
    return model_class(manager, tuple_type)


def register_tuple_models() -> None:
    """Register `_AggregateModel` for the package's named tuples. Call this before compiling."""
    for type_class in types.Tuple, types.NamedTuple:
        default_manager.register(type_class, _create_model)
