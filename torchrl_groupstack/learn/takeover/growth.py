"""Fitting stored weights to a game whose sensors, actions or reward signals have changed.

Each row and column of a layer gets a label that says what it means, before and now. A new input
gets weights of zero, so the network computes what it did.
"""

import copy
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from torchrl_groupstack.training.networks.backbone import Backbone
from torchrl_groupstack.training.networks.encoders import ENTITY_WIDTH, SensorEncoder
from torchrl_groupstack.training.networks.poca import POCACritic
from torchrl_groupstack.training.networks.policy import Policy
from torchrl_groupstack.training.objectives.ppo import ValueCritic
from torchrl_groupstack.training.objectives.sac import QFunction
from torchrl_groupstack.training.specs import AgentSpec
from torchrl_groupstack.vmas.keys import Shape, sensor_keys

State = dict[str, Any]
Labels = list[tuple[Hashable, ...]]

_STACKED = re.compile(r"^StackingSensor_size([1-9]\d*)_")
_RAYS = re.compile(r"Ray|RAY|(?<![a-zA-Z])ray")
_RELUCTANCE = 1.0  # A new choice's logit starts this far below its branch's mean.


class Layout:
    """What a behaviour's weights were, or are, laid out for.

    Attributes:
        shapes: Of each sensor that is not empty, by its position. So are the next three.
        names: Empty where the checkpoint has none.
        frames: How many a vector stacks, from the oldest on. Only its name tells.
        ids: What labels call it. `Change` gives a sensor that is kept the same id on both sides.
        encoded: The vectors and images, in the order of the first layer's columns. Unity's trainer
            has them `interleaved`, and ours puts the vectors first.
    """

    def __init__(
        self, spec: AgentSpec, names: Sequence[str], signals: list[str], interleaved: bool = False
    ) -> None:
        self.spec, self.sensor_names, self.signals = spec, names, signals
        self.shapes = {p: shape for p, shape in enumerate(spec.sensor_shapes) if all(shape)}
        self.names = {p: names[p] if names else "" for p in self.shapes}
        self.frames = dict.fromkeys(self.shapes, 1)
        self.ids: dict[int, Hashable] = {p: p for p in self.shapes}
        self.vectors, self.lists, images = (
            [p for p, shape in self.shapes.items() if len(shape) == rank] for rank in (1, 2, 3)
        )
        self.encoded = sorted(self.vectors + images) if interleaved else self.vectors + images
        self.goals = sorted(set(spec.goal_sensors) & set(self.encoded))
        for p in self.vectors:
            stacked = _STACKED.match(self.names[p])
            if stacked and self.shapes[p][0] % int(stacked[1]) == 0:
                self.frames[p] = int(stacked[1])
        self.label_actions("kept")

    def label_actions(self, tag: str) -> None:
        """Labels that differ only in their last item are the choices of one branch."""
        self.continuous: Labels = [(tag, i, "mean", 0) for i in range(self.spec.continuous)]
        sizes = enumerate(self.spec.branches)
        self.choices: Labels = [(tag, branch, i) for branch, size in sizes for i in range(size)]

    def show(self, position: int) -> str:
        name = self.names[position]
        return f"sensor {repr(name) if name else position} {list(self.shapes[position])}"

    def columns(self, positions: Iterable[int], image_size: int = 0) -> Labels:
        """Label by the sensor, the frame counted back from the latest, and the place in it."""
        labels: Labels = []
        for p in positions:
            size = self.shapes[p][0] // self.frames[p] if p in self.vectors else image_size
            labels += product([self.ids[p]], reversed(range(self.frames[p])), range(size))
        return labels

    def rows(self, network: nn.Module) -> Labels:
        """Label the outputs of its head."""
        if isinstance(network, Policy):
            scales: Labels = [("scale", *label) for label in self.continuous if network.squash]
            return self.continuous + scales + self.choices
        if isinstance(network, QFunction) and self.choices:
            return [(signal, *choice) for signal in self.signals for choice in self.choices]
        return [(signal, 0) for signal in self.signals]

    def own_layers(self, position: int) -> list[str]:
        """How the keys begin of the layers that read this sensor alone."""
        if position in self.lists:
            return [f"entities.from_{of}.{self.lists.index(position)}." for of in ("row", "own")]
        key = sensor_keys(self.spec.sensor_shapes)[position]
        return [] if position in self.vectors else [f"images.{key}."]


class Change:
    """From the layout of a checkpoint to that of the game.

    Attributes:
        differences: Those of the sensors and actions, in words. The weights may fit all the same.
    """

    def __init__(self, before: Layout, now: Layout) -> None:
        self.before, self.now = before, now
        self.differences = list(_differences(before, now))
        pairs = _match(before, now) if self.differences else {p: p for p in now.shapes}
        self._rearranged = {p for p in pairs if _is_rearranged(before, pairs[p], now, p)}
        # Each kept sensor's old position, by its new one.
        self._sources = {p: source for p, source in pairs.items() if p not in self._rearranged}
        now.ids = {p: self._sources.get(p, ("new", p)) for p in now.shapes}
        if not before.goals:  # Unity's checkpoints do not mark them.
            before.goals = sorted(self._sources[p] for p in now.goals if p in self._sources)
        if not before.sensor_names:
            self._guess_old_frames()
        old, new = ((each.spec.continuous, *each.spec.branches) for each in (before, now))
        # If one has shrunk, nothing tells which of the actions are left.
        self._keeps_actions = len(old) <= len(new) and all(map(int.__le__, old, new))
        if not self._keeps_actions:
            before.label_actions("dropped")

    def describe(self) -> Iterator[str]:
        """Say what becomes of each sensor, and of the actions."""
        before, now, has_widened = self.before, self.now, False
        for position, shape in now.shapes.items():
            if position in self._rearranged:
                yield f"new: {now.show(position)}, since rays and stacks do not grow at their end"
            elif (source := self._sources.get(position)) is None:
                yield f"new: {now.show(position)}"
            elif before.shapes[source] == shape:
                yield f"kept: {now.show(position)}, which was {before.show(source)}"
            else:
                has_widened = True
                yield f"widened at its end: {now.show(position)}, which was {before.show(source)}"
        for source in sorted(before.shapes.keys() - self._sources.values()):
            yield f"dropped: {before.show(source)}"
        old, new = (
            f"{each.spec.continuous} continuous and branches {list(each.spec.branches)}"
            for each in (before, now)
        )
        if not self._keeps_actions:
            yield f"new: all the actions, since {old} have not simply grown into {new}"
        else:
            yield f"kept: the actions, {old}" + ("" if old == new else f"; new: the rest of {new}")
        if has_widened:
            yield "Check that the new values come last. If it is a ray sensor, name it with 'Ray'."
        if not before.sensor_names:
            yield "The file names no sensors, so they were paired by shape and order."

    def adapt(self, part: nn.Module, stored: State) -> State:
        """Give a state for `part`. It lacks what cannot be carried over."""
        state, fresh = copy.copy(stored), part.state_dict()
        widths = (len(v) for k, v in (*stored.items(), *fresh.items()) if "dense.0.bias" in k)
        self._image_size = next(widths, 0)  # the columns that an image's encoding takes
        for name, module in part.named_modules():
            at = f"{name}." if name else ""
            encoder = getattr(module, "encoder", None)
            if isinstance(module, SensorEncoder):
                self._adapt_encoder(module, state, at)
            elif isinstance(module, Backbone) and isinstance(encoder, SensorEncoder):
                self._adapt_backbone(module, state, fresh, at)
            elif isinstance(module, POCACritic) and isinstance(encoder, SensorEncoder):
                for key in (f"{at}seeing.weight", f"{at}acting.weight"):
                    _move(state, key, 1, *self._inputs(fresh[key].shape[1]))
            if isinstance(module, Policy):
                _move(state, "log_scale", 0, self.before.continuous, self.now.continuous)
            if isinstance(module, Policy | QFunction | ValueCritic | POCACritic):
                self._adapt_head(module, state, fresh, f"{at}head.")
        if isinstance(part, nn.Linear):  # the head of a shared critic
            self._adapt_head(part, state, fresh, "")
        return state

    def _guess_old_frames(self) -> None:
        for position, source in self._sources.items():
            old_size, count = self.before.shapes[source][0], self.now.frames[position]
            frame_size = self.now.shapes[position][0] // count
            if count > 1 and old_size % frame_size == 0:  # It has gained frames.
                self.before.frames[source] = old_size // frame_size
            elif old_size % count == 0:  # Each frame has gained values.
                self.before.frames[source] = count

    def _adapt_encoder(self, encoder: SensorEncoder, state: State, at: str) -> None:
        before, now = self.before, self.now
        old, new = before.columns(before.vectors), now.columns(now.vectors)
        if old != new and (count := state.get(f"{at}normalizer.count")) is not None:
            # A new column has a count of its own, or its statistics would hardly move.
            state[f"{at}normalizer.count"] = count.expand(len(old))
            for name, blank in (("count", 0), ("mean", 0), ("variance", 1)):
                _move(state, f"{at}normalizer.{name}", 0, old, new, blank)
        old, new = (each.columns(each.encoded, self._image_size) for each in (before, now))
        _move(state, f"{at}entities.own.0.weight", 1, old, new)

        fresh = encoder.state_dict()
        starts = tuple(at + start for p in before.shapes for start in before.own_layers(p))
        stored = {key: state.pop(key) for key in list(state) if key.startswith(starts)}
        for position, source in self._sources.items():
            for was, start in zip(before.own_layers(source), now.own_layers(position), strict=True):
                for key, value in stored.items():
                    target = start + key.removeprefix(at + was)
                    if key.startswith(at + was) and target in fresh:
                        state[at + target] = _widened(value, fresh[target])

    def _adapt_backbone(self, backbone: Any, state: State, fresh: State, at: str) -> None:
        hyper, last = backbone.hyper, f"{at}hyper.weights.5."
        old, new = self._inputs(backbone.layers[0].in_features if backbone.layers else hyper.inputs)
        _move(state, f"{at}layers.0.weight", 1, old, new)
        if hyper is None:
            return
        plain = f"{at}layers.{len(backbone.layers)}."
        if f"{plain}weight" in state and f"{last}bias" not in state:
            # The first goal: whatever it is, it makes the weights that the layer had.
            state |= {key: value for key, value in fresh.items() if f"{at}hyper." in key}
            state[f"{last}weight"] = torch.zeros_like(fresh[f"{last}weight"])
            state[f"{last}bias"] = state.pop(f"{plain}weight").T.flatten()
            state[f"{at}hyper.bias"] = state.pop(f"{plain}bias")
            return
        was, now = (each.columns(each.goals, self._image_size) for each in (self.before, self.now))
        _move(state, f"{at}hyper.weights.0.weight", 1, was, now)
        if not backbone.layers:  # It makes the first layer: a weight for each input and unit.
            old = list(product(old, range(hyper.outputs)))
            new = list(product(new, range(hyper.outputs)))
            for kind in ("weight", "bias"):
                _move(state, last + kind, 0, old, new)

    def _adapt_head(self, network: nn.Module, state: State, fresh: State, at: str) -> None:
        """A new choice starts as the mean of its branch, and any other new row afresh."""
        old, new = self.before.rows(network), self.now.rows(network)
        places = {label: place for place, label in enumerate(old)}
        for key in [key for key in fresh if key.startswith(at) and key in state and old != new]:
            stored = state.pop(key)
            if stored.shape != (len(old), *fresh[key].shape[1:]):
                continue
            state[key] = fresh[key].to("cpu", copy=True)
            for row, label in enumerate(new):
                if label in places:
                    state[key][row] = stored[places[label]]
                elif branch := [places[other] for other in old if other[:-1] == label[:-1]]:
                    state[key][row] = stored[branch].mean(0)
                    if isinstance(network, Policy) and key.endswith("bias"):
                        state[key][row] -= _RELUCTANCE

    def _inputs(self, width: int) -> tuple[Labels, Labels]:
        """The encoding, then what fills the width: continuous actions, choices, a done flag."""
        before, now = self.before, self.now
        old, new = (each.columns(each.encoded, self._image_size) for each in (before, now))
        entities: Labels = [("entities", i) for i in range(ENTITY_WIDTH)]
        old += entities if before.lists else []
        new += entities if now.lists else []
        if len(new) < width:
            old, new = old + before.continuous, new + now.continuous
        if len(new) < width:
            old, new = old + before.choices, new + now.choices
        if len(new) < width:
            old, new = [*old, ("done",)], [*new, ("done",)]
        return old, new


def _differences(before: Layout, now: Layout) -> Iterator[str]:
    for field in ("sensor_shapes", "goal_sensors", "continuous", "branches"):
        old, new = getattr(before.spec, field), getattr(now.spec, field)
        if old != new:
            yield f"{field} was {old}, and is now {new}"
    old, new = before.sensor_names, now.sensor_names  # Unity sorts by name, so a new one can move.
    if any(name in new and name != other for name, other in zip(old, new, strict=False)):
        yield f"the sensors' order was {old}, and is now {new}"


def _match(before: Layout, now: Layout) -> dict[int, int]:
    """Pair sensors by name, and the rest in order: as many as can be, and then as many alike."""
    old_names, new_names = (
        {p: re.sub(r"_size\d+$", "", _STACKED.sub("", name)) for p, name in each.names.items()}
        for each in (before, now)
    )
    pairs = {}
    for position, name in new_names.items():
        sources = [source for source, other in old_names.items() if name and name == other]
        is_unique = len(sources) == 1 and list(new_names.values()).count(name) == 1
        if is_unique and _has_grown(before.shapes[sources[0]], now.shapes[position]):
            pairs[position] = sources[0]
    old = [source for source in old_names if source not in pairs.values()]
    new = [position for position in new_names if position not in pairs]

    @cache
    def best(i: int, j: int) -> tuple[int, int, dict[int, int]]:
        """Of `old[i:]` and `new[j:]`: how many pair up, how many of those are alike, and how."""
        if i == len(old) or j == len(new):
            return 0, 0, {}
        options = [best(i, j + 1), best(i + 1, j)]
        was, shape = before.shapes[old[i]], now.shapes[new[j]]
        may_be_wider = old_names[old[i]] in ("", new_names[new[j]])
        if was == shape or (may_be_wider and _has_grown(was, shape)):
            count, alike, rest = best(i + 1, j + 1)
            options.insert(0, (count + 1, alike + (was == shape), {new[j]: old[i]} | rest))
        return max(options, key=lambda option: option[:2])

    return pairs | best(0, 0)[2]


def _has_grown(old: Shape, new: Shape) -> bool:
    """A vector may gain values, an image channels, and a list columns or any number of rows."""
    if len(old) != len(new):
        return False
    return old[1] <= new[1] if len(old) == 2 else old[0] <= new[0] and old[1:] == new[1:]


def _is_rearranged(before: Layout, source: int, now: Layout, position: int) -> bool:
    """Whether a sensor's old values have moved, in a way that its shape does not tell.

    A new tag adds a value to each ray, and a new ray changes the others' angles.
    """
    old, new, name = before.shapes[source], now.shapes[position], now.names[position]
    if old == new or len(new) == 2:
        return False
    if len(new) == 3:
        return bool(_STACKED.match(name))
    has_same_frame = old[0] // before.frames[source] == new[0] // now.frames[position]
    return bool(_RAYS.search(name)) and not (before.sensor_names and has_same_frame)


def _widened(stored: Tensor, fresh: Tensor) -> Tensor:
    if stored.ndim < 2 or stored.shape[1] >= fresh.shape[1]:
        return stored
    added = stored.new_zeros(len(stored), fresh.shape[1] - stored.shape[1], *stored.shape[2:])
    return torch.cat([stored, added], 1)


def _move(state: State, key: str, axis: int, old: Labels, new: Labels, blank: int = 0) -> None:
    """Reorder along `axis`, with `blank` where a label is new. What is not as `old` is dropped."""
    stored = state.pop(key, None)
    if stored is not None and stored.shape[axis] == len(old):
        places = {label: place for place, label in enumerate(old)}
        index = torch.tensor([places.get(label, len(old)) for label in new], dtype=torch.long)
        spare = stored.new_full([*stored.shape[:axis], 1, *stored.shape[axis + 1 :]], blank)
        state[key] = torch.cat([stored, spare], axis).index_select(axis, index)
