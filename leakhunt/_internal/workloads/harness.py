"""Describes what runs a scenario's loop in the target."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ..judge.stopping import Stopper
from ..judge.thresholds import Stopping
from ..paths import AGENT_FOLDER


@dataclass(frozen=True, kw_only=True)
class Harness:
    """What runs the loop in the target. By default, the agent loads a scenario."""

    agent_module: str = "session"
    orders: Mapping[str, object] = field(default_factory=dict)
    command: list[str] | None = None  # repeats the soak, where `leakhunt soak` cannot
    modules: tuple[str, ...] = ()  # a test runner's, whose own records are not the test's leaks
    unset_variables: tuple[str, ...] = ()
    # For a soak with no given length:
    new_stopper: Callable[[], Stopper] = Stopper
    most_seconds: float = Stopping.MOST_SECONDS

    @property
    def hidden_paths(self) -> list[str]:
        """The parts of paths whose frames are left out of a failure's stack."""
        runner = [f"/{name[:-1]}/" for name in self.modules if name.endswith(".")]
        return [str(AGENT_FOLDER), "<frozen importlib", *runner]
