"""The `sa-rl` command."""

import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from sa_rl.cli.commands import app

EXIT_INVALID_INPUT = 2


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments` and return its exit status.

    A failure is reported as one line on standard error.
    """
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            return app(arguments, prog_name="sa-rl", standalone_mode=False) or 0
        except Exception as error:
            if os.environ.get("SA_RL_TRACEBACK"):
                raise
            _print_diagnostic("error", _format_error(error))
            return EXIT_INVALID_INPUT


def _format_error(error: Exception) -> str:
    if hasattr(error, "format_message"):  # A usage error, whose class Typer does not export.
        return f"{error.format_message().rstrip('.')}. See sa-rl --help.".replace("?.", "?")
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    if isinstance(error, ValueError | TypeError | OSError):
        return str(error)
    return f"{type(error).__name__}: {error} (SA_RL_TRACEBACK=1 shows the traceback.)"


def _show_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
    _print_diagnostic("warning", str(message))


def _print_diagnostic(level: str, text: str) -> None:
    print(f"sa-rl: {level}: {' '.join(text.split())}", file=sys.stderr)
