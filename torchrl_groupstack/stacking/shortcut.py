"""Straight-line moves for the commonest layout: `(group, agent, leaf)` keys and no padding.

With few agents the general walk costs more than the copying. A shortcut gives up, by returning
None, on anything unusual or wrong, and the walk then handles or reports it.
"""

import torch
from tensordict import TensorDict, TensorDictBase

from torchrl_groupstack._tensordict import assemble, assemble_many, dimension_names, entries
from torchrl_groupstack.stacking.layout import Leaf, Route


class Shortcut:
    def __init__(self, forward: Route) -> None:
        homes = {
            name: (block.path[0], key)
            for block in forward.source
            for name, key in zip(block.agents, block.keys or (), strict=True)
        }
        self._n_agents = len(homes)
        self._parents = [block.path[0] for block in forward.source]
        self._shared = [new[0] for _, new in forward.shared]
        self._groups = [
            (block.path[0], [homes[name] for name in block.agents], block.tree)
            for block in forward.target
        ]

    @classmethod
    def if_possible(cls, forward: Route) -> "Shortcut | None":
        per_agent = all(block.keys and len(block.path) == 1 for block in forward.source)
        plain = all(
            not (block.keys or block.padded or block.lazy)
            and len(block.path) == 1
            and all(isinstance(leaf, Leaf) for leaf in block.tree.values())
            for block in forward.target
        )
        return cls(forward) if per_agent and plain and not forward.renames else None

    def stack(self, data: TensorDictBase) -> TensorDict | None:
        root, batch, device = dict(entries(data)), data.batch_size, data.device
        try:
            parents = {key: entries(root.pop(key)) for key in self._parents}
            if sum(map(len, parents.values())) != self._n_agents or dimension_names(data):
                return None
            for group, homes, tree in self._groups:
                rows = [entries(parents[parent][agent]) for parent, agent in homes]
                if group in root or sum(map(len, rows)) != len(rows) * len(rows[0]):
                    return None
                shape, stacked = (*batch, len(rows)), {}
                for key in rows[0]:
                    value = stacked[key] = torch.stack([row[key] for row in rows], len(batch))
                    if value.shape != shape + tree[key].shape:
                        return None
                root[group] = assemble(stacked, torch.Size(shape), device)
        except (KeyError, RuntimeError, TypeError, AttributeError):
            return None
        return assemble(root, batch, device)

    def unstack_for_env(self, data: TensorDictBase, skips_flags: bool) -> TensorDict | None:
        root, batch, device = dict(entries(data)), data.batch_size, data.device
        nodes = [root.pop(group, None) for group, _, _ in self._groups]
        if any(key in root for key in self._parents + self._shared) or dimension_names(data):
            return None
        parents: dict[str, dict[str, TensorDict]] = {key: {} for key in self._parents}
        for node, (_, homes, tree) in zip(nodes, self._groups, strict=True):
            if type(node) is not TensorDict:
                return None
            shape, rows = (*batch, len(homes)), [{} for _ in homes]  # type: ignore[var-annotated]
            for key, value in entries(node).items():
                leaf = tree.get(key)
                if leaf is None or (skips_flags and leaf.is_flag):
                    continue
                if type(value) is not torch.Tensor or value.shape != shape + leaf.shape:
                    return None
                column = (value.clone() if leaf.is_input else value).unbind(len(batch))
                for row, own in zip(rows, column, strict=True):
                    row[key] = own
            if not rows[0]:
                return None
            for (parent, agent), made in zip(
                homes, assemble_many(rows, batch, device), strict=True
            ):
                parents[parent][agent] = made
        for key, agents in parents.items():
            root[key] = assemble(agents, batch, device)
        return assemble(root, batch, device)
