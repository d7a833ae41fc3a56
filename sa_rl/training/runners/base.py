"""The interface between the trainer and a source of samples."""

from abc import ABC, abstractmethod


class Runner(ABC):
    """Draws samples and applies the update to all learners.

    Attributes:
        overwrites_values: Whether it finally replaces the values, which makes adjustments useless.
        min_chunk_size: The number of steps that justifies the fixed cost of a call of `advance`.
    """

    overwrites_values = False
    min_chunk_size = 1

    @abstractmethod
    def advance(self, step_count: int, threads: int | None = None) -> None:
        """Take `step_count` steps with every learner, on at most `threads` threads."""

    def close(self) -> None:  # noqa: B027
        """Close the environment instances that the runner created. A second call does nothing."""
