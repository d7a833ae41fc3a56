"""What `plan` and `check_algorithm` require of an agent, which this package does not import."""

from typing import Any, Protocol, Self, runtime_checkable

from sa_rl._util.types import Floats
from sa_rl.analysis.errors import Analysis
from sa_rl.mdp.model import FiniteMDP
from sa_rl.sa.operator import Operator
from sa_rl.sa.stepsizes import Stepsize
from sa_rl.training.algorithm import Algorithm, Task
from sa_rl.training.config import AgentConfig
from sa_rl.training.resolution import ResolvedConfig
from sa_rl.training.run_state import RunState


@runtime_checkable
class AnalyzableAgent(Protocol):
    """The members of `sa_rl.agents.Agent` that an analysis may use."""

    name: str
    algorithm: Algorithm
    task: Task
    model: FiniteMDP | None
    config: AgentConfig
    resolved: ResolvedConfig
    run_state: RunState
    analysis: Analysis

    @property
    def stepsize(self) -> Stepsize: ...

    @property
    def start(self) -> Floats: ...

    @property
    def operator(self) -> Operator: ...

    @property
    def num_timesteps(self) -> int: ...

    def variant(self, **changes: Any) -> Self: ...

    def get_bound_unavailable_reason(self) -> str | None: ...
