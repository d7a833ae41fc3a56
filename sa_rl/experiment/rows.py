"""The rows of a comparison's data frame."""

import math
from typing import Any

import numpy as np

from sa_rl.experiment.result import Result
from sa_rl.tracking import tags


def build_rows(result: Result, all_steps: bool) -> list[dict[str, Any]]:
    """Return a row for the last measured step of `result`, or for each one if `all_steps`."""
    names = {"label": result.label, "algorithm": result.algorithm}
    names |= {"environment": result.environment, "status": result.status, "metric": result.metric}
    empty_row = dict.fromkeys(("samples", "value", "margin", "bound", "certificate"), math.nan)
    rows = [empty_row]
    if result.metric in result.curves and len(result.steps):
        columns: list[Any] = [result.steps, *result.band()]
        columns += [_look_up_history(result, tag) for tag in (tags.BEST_BOUND, tags.CERTIFICATE)]
        rows = [dict(zip(empty_row, row, strict=True)) for row in zip(*columns, strict=True)]
    if not all_steps:
        rows = rows[-1:] if result.status == "finished" else [empty_row]
    parameters = {
        f"{key} (grid)" if key in names | empty_row else key: value
        for key, value in result.parameters.items()
    }
    return [names | parameters | row for row in rows]


def _look_up_history(result: Result, tag: str) -> list[float]:
    """Return the column `tag` at `result.steps`, with NaN where it was not logged."""
    if tag not in result.history:
        return [math.nan] * len(result.steps)
    values = dict(zip(np.asarray(result.history[tags.STEP]), result.history[tag], strict=True))
    return [values.get(step, math.nan) for step in result.steps]
