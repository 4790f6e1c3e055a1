"""FlattenBranches."""

import math
from typing import NamedTuple

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.data import Categorical, Composite, MultiCategorical
from torchrl.envs import Transform

from torchrl_groupstack._compat import draw_under
from torchrl_groupstack.errors import DataError, LayoutError
from torchrl_groupstack.grouping.kinds import Shape, kind_of
from torchrl_groupstack.stacking.specs import flag_spec

_MOST_CHOICES = 1 << 16


class _Branched(NamedTuple):
    action: tuple[str, ...]
    mask: tuple[str, str]
    sizes: Shape
    allowed: Tensor  # The latest mask, under which random actions are drawn.


class FlattenBranches(Transform):
    """Turn a group's discrete branches into one `Categorical`, with a choice for each combination.

    It is for learners that know only one `Categorical`, such as QMIX. `action_mask` then allows
    the combinations whose every part is allowed. The first branch changes slowest, as in
    `torch.unravel_index`. Groups with one branch or none stay as they are.

    Raises:
        LayoutError: if a group has more than 65,536 combinations.

    Examples:
        >>> from torchrl_groupstack import make_unity_env
        >>> from torchrl_groupstack.standin import LocalEnvironment
        >>> env = make_unity_env(LocalEnvironment("sorter"))  # three branches of three choices
        >>> env = env.append_transform(FlattenBranches())
        >>> env.full_action_spec["agents", "action"].n
        27
        >>> env.reset()["agents", "action_mask"].shape[-1]
        27
        >>> env.close()
    """

    def __init__(self) -> None:
        super().__init__()
        self._found: list[_Branched] | None = None

    @property
    def branches(self) -> dict[str, Shape]:
        """The sizes of the branches of each group that is flattened."""
        return {branched.action[0]: branched.sizes for branched in self._branched()}

    def transform_action_spec(self, action_spec: Composite) -> Composite:
        for action, _, _, allowed in self._branched():
            spec = Categorical(allowed.shape[-1], allowed.shape[:-1], device=allowed.device)
            action_spec[action] = draw_under(spec, allowed)
        return action_spec

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        for _, mask, _, allowed in self._branched():
            if observation_spec.get(mask, None) is not None:
                observation_spec[mask] = flag_spec(allowed.shape, allowed.device)
        return observation_spec

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        for _, mask, sizes, allowed in self._branched():
            if (by_branch := next_tensordict.get(mask, None)) is not None:
                next_tensordict.set(mask, allowed.copy_(_combinations(by_branch, sizes)).clone())
        return next_tensordict

    def _reset(
        self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
        return self._call(tensordict_reset)

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        for action, mask, sizes, _ in self._branched():
            if (choice := tensordict.get(action, None)) is not None:
                tensordict.set(action, _parts(choice, sizes, action))
            # TorchRL copies the input to the output in rows that it does not step.
            if (allowed := tensordict.get(mask, None)) is not None:
                tensordict.set(mask, _by_branch(allowed, sizes))
        return tensordict

    def _branched(self) -> list[_Branched]:
        if self._found is None:
            if self.parent is None:
                raise LayoutError("FlattenBranches needs an env: env.append_transform(...) it.")
            self._found = _find(self.parent.full_action_spec)
            self.in_keys_inv = self.out_keys_inv = [branched.action for branched in self._found]
        return self._found


def _find(action_spec: Composite) -> list[_Branched]:
    found = []
    for key, spec in action_spec.items(True, True):
        if not isinstance(spec, MultiCategorical):
            continue
        sizes = kind_of(spec, spec.ndim - 1).branches
        if key[1:] not in (("action",), ("action", "discrete")) or not sizes:
            raise LayoutError(
                f"Cannot flatten {key!r}: FlattenBranches takes a group's 'action', with the same "
                "branches for every agent. Put it right after as_vmas or make_unity_env."
            )
        if math.prod(sizes) > _MOST_CHOICES:
            raise LayoutError(
                f"The branches {sizes} of group {key[0]!r} have {math.prod(sizes):,} combinations, "
                f"and at most {_MOST_CHOICES:,} can be flattened. Use a learner that takes "
                "branches, such as make_actor with MaskedPPOLoss."
            )
        with torch.inference_mode(False):  # It is updated in place, in any mode.
            allowed = spec.nvec.new_ones(*spec.shape[:-1], math.prod(sizes), dtype=torch.bool)
        found.append(_Branched(key, (key[0], "action_mask"), sizes, allowed))
    return found


def _combinations(allowed: Tensor, sizes: Shape) -> Tensor:
    joint, *others = allowed.split(sizes, -1)
    for branch in others:
        joint = (joint.unsqueeze(-1) & branch.unsqueeze(-2)).flatten(-2)
    return joint


def _by_branch(joint: Tensor, sizes: Shape) -> Tensor:
    grid = joint.reshape(*joint.shape[:-1], *sizes)
    branches = [grid.movedim(i - len(sizes), joint.ndim - 1) for i in range(len(sizes))]
    return torch.cat([b.reshape(*b.shape[: joint.ndim], -1).any(-1) for b in branches], -1)


def _parts(choice: Tensor, sizes: Shape, key: NestedKey) -> Tensor:
    count = math.prod(sizes)
    # `unravel_index` would wrap a wrong choice round.
    if choice.is_floating_point() or ((choice < 0) | (choice >= count)).any():
        raise DataError(
            f"The action {key} must be a whole number from 0 to {count - 1} for each agent. "
            "Size the policy's output from env.full_action_spec."
        )
    return torch.stack(torch.unravel_index(choice, sizes), -1)
