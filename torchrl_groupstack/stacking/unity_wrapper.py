"""Give TorchRL's Unity wrapper what it expects of its caller."""

from typing import Any

import numpy as np
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from torchrl_groupstack import _torchrl
from torchrl_groupstack._compat import episode_state, innermost, transforms_on
from torchrl_groupstack._tensordict import assemble, entries
from torchrl_groupstack.grouping.kinds import leaves


class LastObservations:
    """Remembers what the agents last observed, beneath the transform.

    For an agent that is not in Unity's message, the wrapper copies the observation from its input.
    That must be its own last one, or later transforms would be applied twice, and at a reset there
    is none. Remove when the wrapper remembers its observations itself.
    """

    def __init__(self, parent: EnvBase) -> None:
        self._wrapper = innermost(parent)
        state = dict(leaves(parent.full_state_spec))
        keys = tuple(key for key, _ in leaves(parent.full_observation_spec) if key not in state)
        # Only these values are kept, since the rest of an output is freed faster at once.
        self._last: list[Any] = episode_state(parent).setdefault(("observed", keys), [])
        # Each node and each leaf is given by the number of the node above it, and its own name.
        nodes = list(dict.fromkeys(key[:end] for key in keys for end in range(len(key))))
        numbers = {path: number for number, path in enumerate(nodes)}
        self._nodes = [(numbers[path[:-1]], path[-1]) for path in nodes[1:]]
        self._leaves = [(numbers[key[:-1]], key[-1]) for key in keys]
        # A transform beneath changes the wrapper's copy again, and a worker process copies a stale
        # observation, since it gets actions only. So there the copies are replaced.
        is_bare = not (self._wrapper.batch_size or list(transforms_on(parent)))
        sensors = (key for key, _ in leaves(self._wrapper.full_observation_spec))
        self._replaced = set() if is_bare else set(sensors).intersection(keys)

    def before_step(self, data: TensorDictBase) -> TensorDictBase:
        """Put the last observations into `data`, in place."""
        if not self._last:
            self._remember(self.before_reset(None))
        nodes = self._open(data)
        for (node, name), value in zip(self._leaves, self._last, strict=True):
            if value is not None:
                nodes[node][name] = value
        return data

    def before_reset(self, data: TensorDictBase | None) -> TensorDictBase:
        zeros = self._wrapper.observation_spec.zero()
        return zeros if data is None else zeros.update(data)

    def after_step(self, output: TensorDictBase) -> None:
        if self._replaced:
            last = self._as_data()
            for worker, rows in enumerate(zip(*self._messages().values(), strict=True)):
                present = {f"agent_{i}" for both in rows for steps in both for i in steps.agent_id}
                row = worker if self._wrapper.batch_size else ...
                for key in self._replaced:
                    if key[1] not in present:
                        output.get(key)[row] = last.get(key)[row]
        self._remember(output)

    def after_reset(self, output: TensorDictBase, reset: Tensor | None) -> None:
        """Refresh the masks, and start no agent on its last episode's final observation.

        Remove when the wrapper's reset updates its masks, and ignores the endings in its message.
        """
        _torchrl.refresh_unity_masks(self._wrapper)
        self._mend_first_observations(output)
        if reset is not None and output.ndim and self._last:
            output = output.where(reset.reshape(output.shape), self._as_data(), pad=0)
        self._remember(output)

    def _remember(self, output: TensorDictBase) -> None:
        nodes = self._open(output)
        self._last[:] = [nodes[node].get(name) for node, name in self._leaves]

    def _as_data(self) -> TensorDictBase:
        return self.before_step(assemble({}, self._wrapper.batch_size, self._wrapper.device))

    def _open(self, data: TensorDictBase) -> list[dict[str, Any]]:
        """The entries of each node, by its number. One that is absent is made."""
        nodes = [entries(data)]
        for above, name in self._nodes:
            if name not in nodes[above]:
                nodes[above][name] = assemble({}, data.batch_size, data.device)
            nodes.append(entries(nodes[above][name]))
        return nodes

    def _messages(self) -> dict[str, list[Any]]:
        """Each behaviour's decisions and endings, for each worker."""
        behaviors = _torchrl.on_workers(self._wrapper, "behavior_specs")[0]
        return {name: _torchrl.unity_messages(self._wrapper, name) for name in behaviors}

    def _mend_first_observations(self, output: TensorDictBase) -> None:
        specs = _torchrl.on_workers(self._wrapper, "behavior_specs")[0]
        groups = _torchrl.on_workers(self._wrapper, "agent_name_to_group_name_map")[0]
        for behavior, workers in self._messages().items():
            sensors = specs[behavior].observation_specs
            for worker, (decisions, endings) in enumerate(workers):
                row = worker if self._wrapper.batch_size else ...
                for agent in endings:
                    name, final = f"agent_{agent}", endings[agent].obs
                    decides = agent in decisions.agent_id
                    first = decisions[agent].obs if decides else [0 * sensor for sensor in final]
                    for position, sensor in enumerate(sensors):
                        key = (groups[name], name, sensor.name or f"observation_{position}")
                        given = output.get(key, None)
                        # What an earlier transform has changed is beyond repair.
                        if given is not None and np.array_equal(given[row].cpu(), final[position]):
                            given[row] = given.new_tensor(first[position])
