"""Opens the first release's pickles of transforms, actors and critics, whose classes have moved.

Importing it makes this module answer to the names of theirs.
"""

import sys
from typing import NamedTuple

from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.data import Composite
from torchrl.envs import Transform

from torchrl_groupstack._compat import draw_under
from torchrl_groupstack.training import networks
from torchrl_groupstack.training.groups import features
from torchrl_groupstack.training.groups.actor import Heads, RecurrentHeads, Sampler  # noqa: F401
from torchrl_groupstack.training.groups.critic import Critic, _Value  # noqa: F401
from torchrl_groupstack.training.groups.memory import MemoryPrimer  # noqa: F401
from torchrl_groupstack.training.networks.layers import Memory  # noqa: F401
from torchrl_groupstack.training.networks.normalizer import Normalizer  # noqa: F401

for name in ("actor", "critic", "flat", "layers", "memory", "normalizer"):
    sys.modules[f"torchrl_groupstack.training.{name}"] = sys.modules[__name__]
for name in ("DefaultNetwork", "EntityEncoder", "Features", "PixelEncoder"):
    setattr(networks, name, getattr(features, name))  # That module's name is now a package's.


class _Seats(NamedTuple):
    """What a `MemoryPrimer` kept of its last step. It notes that anew at the next."""

    memory: Tensor
    agent_id: Tensor | None
    state: Tensor | None


class _LegalRandomActions(Transform):
    """What `flat_keys` appended, to keep `action_mask` in the action's spec."""

    _action: NestedKey
    _allowed: Tensor

    def transform_action_spec(self, action_spec: Composite) -> Composite:
        draw_under(action_spec[self._action], self._allowed)
        return action_spec

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        self._allowed.copy_(next_tensordict.get("action_mask"))
        return next_tensordict

    def _reset(
        self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
        return self._call(tensordict_reset)
