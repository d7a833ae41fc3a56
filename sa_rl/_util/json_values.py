"""Conversion of Python and NumPy values to the types that JSON can represent."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np


def convert_to_json_value(
    value: Any,
    *,
    non_finite: Literal["null", "constants"] = "null",
    fallback: Callable[[Any], Any] = str,
) -> Any:
    """Return `value` as nested dicts, lists, strings, numbers, booleans and None.

    Dataclasses and mappings become dicts with string keys. Sequences and arrays become lists.

    Args:
        value: The value to convert.
        non_finite: "null" replaces infinity and NaN, which standard JSON lacks, with None.
            "constants" keeps them as floats.
        fallback: Converts an object of any other type. Its result is converted in turn.
    """
    from pydantic_core import to_jsonable_python  # Deferred, to keep `import sa_rl` fast.

    def convert_unknown(item: Any) -> Any:
        if isinstance(item, np.ndarray | np.generic):
            return item.tolist()
        if isinstance(item, Mapping):
            return dict(item)
        return list(item) if isinstance(item, Sequence) else fallback(item)

    return to_jsonable_python(value, inf_nan_mode=non_finite, fallback=convert_unknown)
