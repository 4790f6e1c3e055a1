"""What the stacked entries are called. `as_vmas` hands the transform another `Naming`."""

from tensordict import TensorDict, TensorDictBase
from torchrl.data import Composite
from torchrl.envs import EnvBase

from torchrl_groupstack.grouping.agents import Agent
from torchrl_groupstack.stacking.done_flags import Held
from torchrl_groupstack.stacking.plan import Plan


class KeyTable:
    """Converts between the stacked leaves and the keys that the user sees. This one keeps them."""

    def spec(self, part: str, stacked: Composite) -> Composite:
        return stacked

    def to_env(self, data: TensorDictBase) -> TensorDictBase:
        return data

    def from_env(self, stacked: TensorDict, actions: Composite, held: Held | None) -> TensorDict:
        """Convert an output, given the stacked action spec with its latest masks.

        `held` has the flags that `done="all"` held before this step, and is None at a reset.
        """
        return stacked


class Naming:
    """Makes the table for an env. It is pickled with the transform, where the table is not."""

    maker: str | None = None  # The function that made the transform, if the user did not.

    def match(self, env: EnvBase, agents: list[Agent]) -> list[Agent]:
        """Give aliases to the leaves that are to stack, though agents name them differently."""
        return agents

    def table(self, env: EnvBase, plan: Plan, adds_root_flags: bool) -> KeyTable:
        return KeyTable()
