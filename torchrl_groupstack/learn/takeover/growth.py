"""Fitting stored weights to a game whose sensors, actions or reward signals have changed.

Each row and column of a layer gets a label that says what it means, before and now. A new input
gets weights of zero, so the network computes what it did.
"""

import copy
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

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


class Layout(NamedTuple):
    """What a behaviour's weights were, or are, laid out for."""

    spec: AgentSpec
    sensor_names: Sequence[str]  # or none
    signals: Sequence[str]
    interleaved: bool = False  # as in Unity's trainer. Ours put the vectors before the images.

    def name(self, position: int) -> str:
        return self.sensor_names[position] if self.sensor_names else ""

    def show(self, position: int) -> str:
        shape = list(self.spec.sensor_shapes[position])
        return f"sensor {repr(self.name(position)) if self.name(position) else position} {shape}"


class Change:
    """From the layout of a checkpoint to that of the game.

    Attributes:
        differences: Those of the sensors and actions, in words. The weights may fit all the same.
    """

    def __init__(self, before: Layout, now: Layout) -> None:
        self.before, self.now = before, now
        self.differences = list(_differences(before, now))
        pairs = {position: position for position in _sensors(now.spec)}
        if self.differences:
            pairs = _match(before, now)
        self._rearranged = {p for p in pairs if _is_rearranged(before, pairs[p], now, p)}
        # Each kept sensor's old position, by its new one.
        self._sources = {p: source for p, source in pairs.items() if p not in self._rearranged}
        old, new = ((each.spec.continuous, *each.spec.branches) for each in (before, now))
        # If one has shrunk, nothing tells which of the actions are left.
        self._keeps_actions = len(old) <= len(new) and all(map(int.__le__, old, new))

    def describe(self) -> Iterator[str]:
        """Say what becomes of each sensor, and of the actions."""
        before, now, has_widened = self.before, self.now, False
        for position in _sensors(now.spec):
            if position in self._rearranged:
                yield f"new: {now.show(position)}, since rays and stacks do not grow at their end"
            elif (source := self._sources.get(position)) is None:
                yield f"new: {now.show(position)}"
            elif before.spec.sensor_shapes[source] == now.spec.sensor_shapes[position]:
                yield f"kept: {now.show(position)}, which was {before.show(source)}"
            else:
                has_widened = True
                yield f"widened at its end: {now.show(position)}, which was {before.show(source)}"
        for source in sorted(set(_sensors(before.spec)) - set(self._sources.values())):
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
            if isinstance(module, Policy | QFunction | ValueCritic | POCACritic):
                self._adapt_head(module, state, fresh, f"{at}head.")
        if isinstance(part, nn.Linear):  # the head of a shared critic
            self._adapt_head(part, state, fresh, "")
        return state

    def _adapt_encoder(self, encoder: SensorEncoder, state: State, at: str) -> None:
        old, new = self._columns(ranks=(1,))
        if old != new and (count := state.get(f"{at}normalizer.count")) is not None:
            # A new column has a count of its own, or its statistics would hardly move.
            state[f"{at}normalizer.count"] = count.expand(len(old))
            for name, blank in (("count", 0), ("mean", 0), ("variance", 1)):
                _move(state, f"{at}normalizer.{name}", 0, old, new, blank)
        _move(state, f"{at}entities.own.0.weight", 1, *self._columns())

        before, now = _own_layers(self.before.spec), _own_layers(self.now.spec)
        stored, fresh = dict(state), encoder.state_dict()
        starts = tuple(at + start for each in before.values() for start in each)
        for key in [key for key in stored if key.startswith(starts)]:
            del state[key]
        for position, source in self._sources.items():
            for was, start in zip(before[source], now[position], strict=True):
                for key in (key for key in fresh if key.startswith(start)):
                    if (value := stored.get(at + was + key.removeprefix(start))) is not None:
                        state[at + key] = _widened(value, fresh[key])

    def _adapt_backbone(self, backbone: Any, state: State, fresh: State, at: str) -> None:
        hyper, last = backbone.hyper, f"{at}hyper.weights.5."
        width = backbone.layers[0].in_features if backbone.layers else hyper.inputs
        old, new = self._inputs(width)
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
        _move(state, f"{at}hyper.weights.0.weight", 1, *self._columns(goals=True))
        if not backbone.layers:
            old, new = (
                [(*label, unit) for label in labels for unit in range(hyper.outputs)]
                for labels in (old, new)
            )
            for kind in ("weight", "bias"):
                _move(state, last + kind, 0, old, new)

    def _adapt_head(self, network: nn.Module, state: State, fresh: State, at: str) -> None:
        """A label longer than 1 is a choice's, and all but its last item name the branch."""
        rows = []
        for layout, (continuous, choices) in zip(
            (self.before, self.now), self._actions(), strict=True
        ):
            if isinstance(network, Policy):
                scales: Labels = [(("scale", label),) for label in continuous if network.squash]
                rows.append(continuous + scales + choices)
            else:
                each = choices if isinstance(network, QFunction) and choices else [()]
                rows.append([(signal, *label) for signal in layout.signals for label in each])
        old, new = rows
        if isinstance(network, Policy) and network.log_scale is not None:
            (was, _), (now, _) = self._actions()
            _move(state, "log_scale", 0, was, now)
        places = {label: place for place, label in enumerate(old)}
        for key in [key for key in fresh if key.startswith(at) and key in state and old != new]:
            stored = state.pop(key)
            if stored.shape != (len(old), *fresh[key].shape[1:]):
                continue
            state[key] = fresh[key].to("cpu", copy=True)
            for row, label in enumerate(new):
                if label in places:
                    state[key][row] = stored[places[label]]
                elif branch := [places[other] for other in old if label[:-1] == other[:-1] != ()]:
                    state[key][row] = stored[branch].mean(0)
                    if isinstance(network, Policy) and key.endswith("bias"):
                        state[key][row] -= _RELUCTANCE

    def _actions(self) -> Iterator[tuple[Labels, Labels]]:
        """The continuous actions and the choices: before, and then now."""
        for tag, layout in ((self._keeps_actions, self.before), (True, self.now)):
            sizes = enumerate(layout.spec.branches)
            choices: Labels = [(("branch", tag, b), i) for b, size in sizes for i in range(size)]
            yield [(("mean", tag, i),) for i in range(layout.spec.continuous)], choices

    def _inputs(self, width: int) -> tuple[Labels, Labels]:
        """The encoding, then what fills the width: continuous actions, choices, a done flag."""
        old, new = self._columns()
        for labels, layout in ((old, self.before), (new, self.now)):
            if any(len(layout.spec.sensor_shapes[p]) == 2 for p in _sensors(layout.spec)):
                labels += [("entities", i) for i in range(ENTITY_WIDTH)]
        for was, now in (*zip(*self._actions(), strict=True), ([("done",)], [("done",)])):
            if len(new) < width:
                old, new = old + was, new + now
        return old, new

    def _columns(self, ranks: Sequence[int] = (1, 3), goals: bool = False) -> tuple[Labels, Labels]:
        """Label by the old position, the frame counted back from the latest, and the place."""
        before, now, sources = self.before, self.now, self._sources
        frames, old_frames = self._frame_counts()

        def label(layout: Layout, names: dict, counts: dict, only: Iterable[int]) -> Labels:
            shapes = layout.spec.sensor_shapes
            labels: Labels = []
            order = [p for p in sorted(only if goals else counts) if len(shapes[p]) in ranks]
            if not (goals or layout.interleaved):
                order.sort(key=lambda position: len(shapes[position]))
            for p in order:
                size = shapes[p][0] // counts[p] if len(shapes[p]) == 1 else self._image_size
                name, back = names.get(p, ("new", p)), range(counts[p] - 1, -1, -1)
                labels += [(name, frame, i) for frame in back for i in range(size)]
            return labels

        new_goals = [p for p in now.spec.goal_sensors if p in frames]
        old_goals = before.spec.goal_sensors or [sources[p] for p in new_goals if p in sources]
        old_goals = [source for source in old_goals if source in old_frames]
        same = {source: source for source in old_frames}
        return label(before, same, old_frames, old_goals), label(now, sources, frames, new_goals)

    def _frame_counts(self) -> tuple[dict[int, int], dict[int, int]]:
        """How many frames each sensor stacks: now, and then before."""
        before, now = self.before, self.now
        frames = {position: _frames(now, position) for position in _sensors(now.spec)}
        old_frames = {source: _frames(before, source) for source in _sensors(before.spec)}
        if before.sensor_names:
            return frames, old_frames
        for position, source in self._sources.items():
            old_size, count = before.spec.sensor_shapes[source][0], frames[position]
            frame_size = now.spec.sensor_shapes[position][0] // count
            if count > 1 and old_size % frame_size == 0:  # It has gained frames.
                old_frames[source] = old_size // frame_size
            elif old_size % count == 0:  # Each frame has gained values.
                old_frames[source] = count
        return frames, old_frames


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
    shapes, new_shapes = before.spec.sensor_shapes, now.spec.sensor_shapes
    old_names, new_names = (
        {p: re.sub(r"_size\d+$", "", _STACKED.sub("", each.name(p))) for p in _sensors(each.spec)}
        for each in (before, now)
    )
    pairs = {}
    for position, name in new_names.items():
        sources = [source for source, other in old_names.items() if name == other != ""]
        is_unique = len(sources) == 1 == [*new_names.values()].count(name)
        if is_unique and _has_grown(shapes[sources[0]], new_shapes[position]):
            pairs[position] = sources[0]
    old = [source for source in old_names if source not in pairs.values()]
    new = [position for position in new_names if position not in pairs]

    @cache
    def best(i: int, j: int) -> tuple[int, int, tuple[tuple[int, int], ...]]:
        if i == len(old) or j == len(new):
            return 0, 0, ()
        options, was, shape = [best(i, j + 1), best(i + 1, j)], shapes[old[i]], new_shapes[new[j]]
        may_be_wider = old_names[old[i]] in ("", new_names[new[j]])
        if was == shape or (may_be_wider and _has_grown(was, shape)):
            count, alike, rest = best(i + 1, j + 1)
            options.insert(0, (count + 1, alike + (was == shape), ((new[j], old[i]), *rest)))
        return max(options, key=lambda option: option[:2])

    return pairs | dict(best(0, 0)[2])


def _has_grown(old: Shape, new: Shape) -> bool:
    """A vector may gain values, an image channels, and a list columns or any number of rows."""
    if len(old) != len(new):
        return False
    return old[1] <= new[1] if len(old) == 2 else old[0] <= new[0] and old[1:] == new[1:]


def _is_rearranged(before: Layout, source: int, now: Layout, position: int) -> bool:
    """Whether a sensor's old values have moved, in a way that its shape does not tell.

    A new tag adds a value to each ray, and a new ray changes the others' angles.
    """
    old, new = before.spec.sensor_shapes[source], now.spec.sensor_shapes[position]
    if old == new:
        return False
    if len(new) == 3:
        return bool(_STACKED.match(now.name(position)))
    if len(new) == 2 or not _RAYS.search(now.name(position)):
        return False
    has_same_frame = old[0] // _frames(before, source) == new[0] // _frames(now, position)
    return not (before.sensor_names and has_same_frame)


def _sensors(spec: AgentSpec) -> list[int]:
    return [position for position, shape in enumerate(spec.sensor_shapes) if all(shape)]


def _frames(layout: Layout, position: int) -> int:
    """A stacked vector holds its frames from the oldest on. Only its name tells how many."""
    shape, stacked = layout.spec.sensor_shapes[position], _STACKED.match(layout.name(position))
    return int(stacked[1]) if stacked and len(shape) == 1 and shape[0] % int(stacked[1]) == 0 else 1


def _own_layers(spec: AgentSpec) -> dict[int, list[str]]:
    """How the keys begin of the layers that read one sensor alone."""
    keys, lists, layers = sensor_keys(spec.sensor_shapes), 0, {}
    for position in _sensors(spec):
        rank = len(spec.sensor_shapes[position])
        layers[position] = [f"images.{keys[position]}."] if rank == 3 else []
        if rank == 2:
            layers[position] = [f"entities.from_row.{lists}.", f"entities.from_own.{lists}."]
            lists += 1
    return layers


def _widened(stored: Tensor, fresh: Tensor) -> Tensor:
    if stored.ndim < 2 or stored.shape[1] >= fresh.shape[1]:
        return stored
    added = stored.new_zeros(len(stored), fresh.shape[1] - stored.shape[1], *stored.shape[2:])
    return torch.cat([stored, added], 1)


def _move(state: State, key: str, axis: int, old: Labels, new: Labels, blank: int = 0) -> None:
    stored = state.pop(key, None)
    if stored is not None and stored.shape[axis] == len(old):
        places = {label: place for place, label in enumerate(old)}
        index = torch.tensor([places.get(label, len(old)) for label in new], dtype=torch.long)
        spare = stored.new_full([*stored.shape[:axis], 1, *stored.shape[axis + 1 :]], blank)
        state[key] = torch.cat([stored, spare], axis).index_select(axis, index)
