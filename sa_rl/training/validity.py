"""Whether the a-priori bounds still apply to the runs, given how they were trained."""

from dataclasses import dataclass

DATA_DEPENDENT_STOP_REASON = (
    "The stopping step depended on the samples, and a bound holds only at a step count that is "
    "fixed in advance. certify() holds at any step. bounds(steps) covers a run of fixed length."
)
# Saved agents store these two reasons, and the first is compared after loading.
_DATASET_REASON = (
    "The agent has learned from recorded data, which need not follow the model's sampling "
    "chain. Use certify(), which rests on the samples alone."
)
_RESTART_REASON = (
    "A live episode was abandoned, by an exception, by loading the agent, or because other "
    "code used its environment. The model's sampling chain has no such restarts. Use certify()."
)
_SEVERAL_ENVIRONMENTS_REASON = (
    "The samples alternate between several environments, and the model's sampling chain is a "
    "single trajectory. Use certify()."
)


@dataclass
class RunValidity:
    """The events that invalidate the a-priori bounds. Further training reverses none of them.

    Attributes:
        has_data_dependent_stop: Whether the step count depends on the samples.
        model_mismatch_reason: How the samples have departed from the model's sampling chain.
    """

    has_data_dependent_stop: bool = False
    model_mismatch_reason: str | None = None

    @property
    def has_learned_from_dataset(self) -> bool:
        """Whether `learn_from` has been called."""
        return self.model_mismatch_reason == _DATASET_REASON

    def restore_events(self, has_data_dependent_stop: bool, mismatch_reason: str | None) -> None:
        """Restore `has_data_dependent_stop` and `mismatch_reason` from a saved agent."""
        self.has_data_dependent_stop = has_data_dependent_stop
        self.model_mismatch_reason = mismatch_reason

    def record_data_dependent_stop(self) -> None:
        """Record that the samples determine the step at which a run stops."""
        self.has_data_dependent_stop = True

    def record_dataset(self) -> None:
        """Record that the runs learn from a dataset."""
        self.model_mismatch_reason = _DATASET_REASON

    def record_several_environments(self) -> None:
        """Record that each run learns from more than one trajectory at a time."""
        self.model_mismatch_reason = self.model_mismatch_reason or _SEVERAL_ENVIRONMENTS_REASON

    def record_restart(self) -> None:
        """Record that a live episode was abandoned."""
        self.model_mismatch_reason = self.model_mismatch_reason or _RESTART_REASON
