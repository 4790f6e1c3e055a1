"""Opens the first release's pickles of `as_vmas`, whose transform had a class of its own."""

from typing import Any

from torchrl_groupstack.stacking.stack import StackAgents
from torchrl_groupstack.vmas.naming import VmasNaming


class StackAsVmas(StackAgents):
    def __setstate__(self, state: dict[str, Any]) -> None:
        del state["_groups"], state["_shared"]
        # The envs around it have cached their specs, so its keys must stay as they were.
        state["_naming"] = VmasNaming(agent_flags=True, integer_sensors=False, seat_state=False)
        self.__class__ = StackAgents
        self.__setstate__(state)
