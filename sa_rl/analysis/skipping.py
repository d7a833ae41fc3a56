"""Skip an analysis that does not apply, and record the reason."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from sa_rl.mdp.limits import TooLarge
from sa_rl.sa.operator import NotApplicable

# A failed precondition, a size limit, or the range of floating point. Any other error is a bug.
_EXPECTED_ERRORS = (NotApplicable, TooLarge, MemoryError, OverflowError, np.linalg.LinAlgError)


@contextmanager
def skip_if_unavailable(name: str, reasons: dict[str, str]) -> Iterator[None]:
    """Suppress an expected error of the analysis `name`, and store its message in `reasons`."""
    try:
        with np.errstate(over="ignore", invalid="ignore"):  # A run may be diverging.
            yield
    except _EXPECTED_ERRORS as error:
        reasons[name] = str(error) or "There is not enough memory for it."
