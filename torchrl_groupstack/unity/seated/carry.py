"""The input of the next step, which in TorchRL's general form takes a fifth of a step."""

from typing import Any

from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Composite

from torchrl_groupstack._tensordict import assemble_many, dimension_names, entries

# The names in a node of the env's output. Under each are those of a node, or None for a leaf.
Names = dict[str, Any]


def names_of(spec: Composite) -> Names:
    return {k: names_of(v) if isinstance(v, Composite) else None for k, v in spec.items()}


def carry_on(step: TensorDictBase, names: Names) -> TensorDict | None:
    """As `step_mdp`, or None unless `step` is plain and its "next" has just these `names`."""
    if type(step) is not TensorDict or dimension_names(step):
        return None
    now = dict(entries(step))
    now.pop("_reset", None)
    return _carried(now, now.pop("next", None), names)


def _carried(now: dict[str, Any], after: Any, names: Names) -> TensorDict | None:
    if type(after) is not TensorDict or entries(after).keys() != names.keys():
        return None
    kept = {k: v if isinstance(v, Tensor) else v.copy() for k, v in now.items() if k not in names}
    for name, value in entries(after).items():
        if names[name] is not None:
            value = _carried(entries(now[name]) if name in now else {}, value, names[name])
            if value is None:
                return None
        elif name == "reward":
            continue
        kept[name] = value
    return assemble_many([kept], after.batch_size, after.device)[0]
