"""The ways in which an agent can draw its samples."""

from enum import StrEnum


class SamplingMode(StrEnum):
    """How samples are drawn. Users pass a member's string value as `sampling=`."""

    TRAJECTORY = "trajectory"
    """Consecutive transitions, episode after episode."""
    IID = "iid"
    """Independent windows, each starting from the trajectory's stationary distribution."""
    SYNCHRONOUS = "synchronous"
    """Sweeps that update every entry once, all from the same estimate."""
