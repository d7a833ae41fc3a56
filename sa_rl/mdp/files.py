"""Load models from CSV and `.npz` files."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from sa_rl._util import archive
from sa_rl.mdp.formats.model_csv import is_saved_verbatim, read_model_csv
from sa_rl.mdp.formats.model_npz import ARCHIVE_KIND, FORMAT_VERSION, read_saved_outcomes
from sa_rl.mdp.formats.terminal_names import (
    TerminalStates,
    resolve_terminal_states,
    validate_terminal_names,
    validate_terminal_states,
)
from sa_rl.mdp.model import FiniteMDP
from sa_rl.mdp.outcomes import Labels, resolve_start_distribution


def load_mdp(
    path: str | PathLike[str],
    model: Hashable = None,
    *,
    decimal: str | None = None,
    layout: Literal["sas", "ass"] | None = None,
    start: Hashable | Mapping[Any, float] = None,
    terminal_states: TerminalStates = None,
    time_limit: int | None = None,
) -> FiniteMDP:
    """Read a transition-list CSV, or an `.npz` that `FiniteMDP.save` wrote or that holds P and R.

    Args:
        path: The file.
        model: The `idoutcome` to read from a CSV file that holds several models.
        decimal: The decimal mark, "." or ",", where the file is ambiguous.
        layout: The axis order of P, as in `FiniteMDP.from_arrays`.
        start: A state's label, or a dict of probabilities by label. It replaces the file's.
        terminal_states: A label or a list of labels. It confirms that these states are terminal,
            although their names nearly match those of other states.
        time_limit: The maximum episode length. It replaces the file's.

    Returns:
        The model, named after the file.

    Raises:
        ValueError: If the file is invalid, or a next state without rows appears to be misspelled.
    """
    if Path(path).suffix.lower() != ".npz":
        mdp = _load_csv(path, model, decimal, terminal_states)
    elif model is not None:
        raise ValueError(f"{path} contains only one model. Omit model={model!r}.")
    else:
        mdp = _load_npz(path, layout)
    validate_terminal_states(mdp, terminal_states)
    if start is not None:
        mdp = _replace_start(mdp, start)
    time_limit = mdp.time_limit if time_limit is None else time_limit
    return replace(mdp, time_limit=time_limit, name=Path(path).stem)


def deserialize_model(arrays: Mapping[str, NDArray[Any]], prefix: str = "") -> FiniteMDP:
    """Validate and return the model stored in `arrays` under keys that start with `prefix`."""
    try:
        return FiniteMDP.from_outcomes(**read_saved_outcomes(arrays, prefix))
    except (KeyError, OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"The saved model is damaged ({error}). Save it again.") from None


def _load_csv(
    path: str | PathLike[str], model: Hashable, decimal: str | None, terminal_states: TerminalStates
) -> FiniteMDP:
    columns = read_model_csv(path, model, decimal, terminal_states)
    try:
        mdp = FiniteMDP.from_outcomes(**columns)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None
    confirmed_labels = resolve_terminal_states(terminal_states, mdp.state_labels)
    next_states = columns["next_state"][~columns["terminated"]]
    try:
        validate_terminal_names(mdp.state_labels, columns["states"], next_states, confirmed_labels)
    except ValueError as error:
        if confirmed_labels or not is_saved_verbatim(mdp, path):
            raise ValueError(f"{path}: {error}") from None
    return mdp


def _load_npz(path: str | PathLike[str], layout: Literal["sas", "ass"] | None) -> FiniteMDP:
    arrays = archive.read_arrays(path)
    if not archive.is_archive(arrays) and {"P", "R"} <= arrays.keys():
        return FiniteMDP.from_arrays(arrays["P"], arrays["R"], layout, start=arrays.get("start"))
    return deserialize_model(
        archive.unpack_archive(arrays, path, ARCHIVE_KIND, FORMAT_VERSION).arrays
    )


def _replace_start(mdp: FiniteMDP, start: Hashable | Mapping[Any, float]) -> FiniteMDP:
    if not isinstance(start, Mapping | Hashable):
        raise TypeError(
            f"start must be a state's label or a dict of probabilities by label, not {start!r}."
        )
    probabilities = start if isinstance(start, Mapping) else {start: 1.0}
    index = {
        label: position for position, label in enumerate(mdp.state_labels) if label in probabilities
    }
    distribution = np.zeros(mdp.n_states)
    for label, probability in probabilities.items():
        if label not in index:
            raise ValueError(f"start names {label!r}, which is not one of the file's states.")
        distribution[index[label]] = probability
    labels = Labels(mdp.state_labels, mdp.action_labels)
    return replace(
        mdp, start=resolve_start_distribution(distribution, mdp.can_act, ~mdp.can_act, labels)
    )
