"""Let one tensordict serve the transforms on both sides of a move.

`TransformedEnv` runs all inverses first, and hands their result to every transform's `_step`.
Earlier transforms read their state from it in the env's layout, and later ones in the new layout.
"""

from collections.abc import Collection
from typing import Any

from tensordict import TensorDict, TensorDictBase, is_leaf_nontensor

from torchrl_groupstack._tensordict import assemble, entries


def keep_both(
    outer: TensorDictBase, inner: TensorDict, inner_roots: Collection[str], spot: str
) -> TensorDict:
    """Add the outer layout to the inner one. Entries whose keys clash are parked at `spot`."""
    both = dict(entries(inner))
    parked: dict[str, Any] = {}
    for key, value in entries(outer).items():
        if both.get(key) is not value:
            (parked if key in both or key in inner_roots else both)[key] = value
    step = both.get("_step")
    if step is not None and not step.any():
        # TorchRL will skip every `_step`, and copy the outer layout from here itself.
        for key, node in parked.items():
            merged = {**entries(both.get(key, node)), **entries(node)}
            both[key] = assemble(merged, node.batch_size, node.device)
    elif parked:
        both[spot] = assemble(parked, inner.batch_size, inner.device)
    return assemble(both, inner.batch_size, inner.device)


def unpark(data: TensorDictBase, spot: str) -> None:
    if spot in entries(data):
        for key, value in data.pop(spot).items():
            data.set(key, value)


def carry_preset_state(data: TensorDictBase, output: TensorDictBase, keys: Collection) -> None:
    """Put in the next state that a policy wrote, which older TorchRL merges in one layout only."""
    for key in keys:
        preset = data.get(("next", key), None)
        if preset is not None and output.get(key, None) is data.get(key, None):
            output.set(key, preset)


def without_preset(
    output: TensorDictBase, preset: TensorDictBase, roots: Collection[str]
) -> TensorDictBase:
    """Take out what TorchRL has merged into the env's output, though it is in the outer layout."""
    merged = [
        key
        for key, value in preset.select(*roots, strict=False).items(True, True, is_leaf_nontensor)
        if output.get(key, None) is value
    ]
    return output.exclude(*merged).filter_empty_() if merged else output


def add_preset(output: TensorDictBase, preset: TensorDictBase) -> None:
    output.update(preset.exclude(*output.keys(True, True, is_leaf=is_leaf_nontensor)))
