"""Printing of a command's output, as a report or as strict JSON."""

import json
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, redirect_stdout
from pathlib import Path
from typing import Any

from sa_rl._util.json_values import convert_to_json_value
from sa_rl.tracking.report import Report

_MAX_LISTED_TERMINAL_STATES = 20


def redirect_user_output() -> AbstractContextManager[Any]:
    """Redirect standard output to standard error, so that user code cannot corrupt the JSON."""
    return redirect_stdout(sys.stderr)


def validate_new_file(path: Path | None) -> None:
    """Raise ValueError if `path`, the value of --output, exists."""
    if path is not None and path.exists():
        raise ValueError(f"{path} already exists. Choose another file name for --output.")


def print_json(output: Mapping[str, Any]) -> None:
    """Print `output` as strict JSON, in which an infinite number is null."""
    print(json.dumps(convert_to_json_value(output), allow_nan=False))


def print_output(
    output: Mapping[str, Any], as_json: bool, build_report: Callable[[], Report]
) -> None:
    """Print `output` as JSON, or print its report followed by notes on the model."""
    if as_json:
        print_json(output)
        return
    print(build_report())
    if labels := output["terminal_states"]:
        label_text = ", ".join(map(repr, labels[:_MAX_LISTED_TERMINAL_STATES]))
        omitted_count = len(labels) - _MAX_LISTED_TERMINAL_STATES
        suffix = f" and {omitted_count:,} more, which --json lists" if omitted_count > 0 else ""
        print(f"\nTerminal states: {label_text}{suffix}")
    if output["estimated"]:
        print(
            "\nThe model is estimated from samples: nothing is guaranteed for the real environment."
        )
