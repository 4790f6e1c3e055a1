"""From a TorchRL actor to its view, after checking that Unity could run it on one agent alone."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from tensordict import NestedKey
from torch import Tensor
from torchrl.envs import EnvBase

from torchrl_groupstack.errors import ExportError
from torchrl_groupstack.training.export.modules import acting_modules
from torchrl_groupstack.training.export.views import ActorView, Described
from torchrl_groupstack.training.groups.actor import Sampler
from torchrl_groupstack.training.scaling import (
    Scaling,
    byte_images,
    flattened_branches,
    scalings,
)
from torchrl_groupstack.training.specs import AgentSpec, key_in, own_attribute, read_specs
from torchrl_groupstack.vmas.keys import Shape

_CANNOT_RUN = (RuntimeError, ValueError, IndexError)


def view_actor(
    actor: Any, env: EnvBase | AgentSpec, group: str | None
) -> tuple[ActorView, AgentSpec, bool]:
    """Give the actor's view, the agent as Unity knows it, and whether its branches are joined."""
    who = "Cannot export the actor" if group is None else f"Cannot export {group!r}"
    actor = acting_modules(actor, group, who)
    if isinstance(env, AgentSpec):
        if not isinstance(actor[-1], Sampler):
            raise ExportError(f"{who}: an actor that make_actor did not build needs its env.")
        spec, home, steps, joined, seats = env, group, [], None, actor[-1].n_agents
    else:
        seats, steps = read_specs(env, group).n_agents, scalings(env, group, actor.in_keys)
        spec, home = _unitys_agent(env, group, steps, who)
        joined = flattened_branches(env, home)

    shapes = spec.sensors | ({"action_mask": (sum(spec.branches),)} if spec.branches else {})
    sources = {name: key_in(home, name) for name in shapes} | {"memory": key_in(group, "memory")}
    view = ActorView(actor, group, sources).eval().requires_grad_(False)
    shapes |= {"memory": (view.memory_size,)} if view.memory_size else {}
    given = {sources[name]: shape for name, shape in shapes.items()}
    view.steps = _follow(steps, given, actor.in_keys, who)

    trial = _Trial(view, shapes, () if group is None else (seats,), who)
    trial.check_actions(spec)
    if not isinstance(env, AgentSpec) and not view.plain:
        scaled = {step.target for step in steps if step.loc is not None}
        trial.find_byte_images(byte_images(env, set(actor.in_keys) - scaled))
    if group is not None:
        trial.check_seats()
        trial.drop_seats()
    return view, replace(spec, branches=joined or spec.branches), joined is not None


def _unitys_agent(
    env: EnvBase, group: str | None, steps: list[Scaling], who: str
) -> tuple[AgentSpec, str | None]:
    """Give the agent with the sensors that Unity has, and the group that they first appear in."""
    specs, shapes = read_specs(env, group), own_attribute(env, "sensor_shapes")
    if not isinstance(shapes, Mapping):
        raise ExportError(
            "The env does not say how its observations divide into sensors. If it wraps an env "
            "from as_vmas or make_unity_env, pass that one. Else wrap it in as_vmas first."
        )
    homes = {group, *(step.source[0] for step in steps)} & shapes.keys()
    if len(homes) != 1:
        raise ExportError(f"{who}: its sensors must come from one of the groups {list(shapes)}.")
    (home,) = homes
    if (home, "valid") in env.observation_spec.keys(True):
        raise ExportError(
            f"{who}: it is padded, so the model would not fit each agent's own sensors and "
            "actions. Train without pad=True."
        )
    version = own_attribute(env, "package_version")
    return AgentSpec(shapes[home], specs.continuous, specs.branches, (), version), home


def _follow(
    steps: list[Scaling], given: dict[NestedKey, Shape], reads: list[NestedKey], who: str
) -> list[Scaling]:
    """Check that Unity's inputs lead to all that the actor reads, and fit the steps to them."""
    known, fitted = dict(given), []
    for step in steps:
        if step.source in known:
            known[step.target] = known[step.source]
            fitted.append(step.for_one(known[step.source]))
    if missing := [key for key in reads if key not in known]:
        raise ExportError(
            f"{who}: its actor reads {missing}, but Unity would give it only {list(given)}. Check "
            "the group and the env; an actor with a state needs make_actor's memory_size."
        )
    return fitted


class _Trial:
    """Runs an actor on noise, with all its seats, to see what it does."""

    def __init__(self, view: ActorView, shapes: dict[str, Shape], seats: Shape, who: str) -> None:
        self.view, self.shapes, self.seats, self.who = view, shapes, seats, who

    def noise(self, seed: int = 0) -> dict[str, Tensor]:
        generator = torch.Generator().manual_seed(seed)
        return {
            name: torch.ones(5, *self.seats, *shape)
            if name == "action_mask"
            else torch.randn(5, *self.seats, *shape, generator=generator)
            for name, shape in self.shapes.items()
        }

    def run(self, inputs: dict[str, Tensor]) -> Tensor:
        return _joined(self.view.describe(self.view.entries(inputs)))

    def check_actions(self, spec: AgentSpec) -> None:
        """The model's constants come from the specs, so the actor must act as they say."""
        view, remedy = self.view, "Pass the env and the group that it was trained on."
        entries = view.entries(self.noise())
        try:
            described = view.describe(entries)
        except (RuntimeError, IndexError) as error:
            raise ExportError(
                f"{self.who}: its actor cannot read {spec.sensors} ({error}). {remedy}"
            ) from error
        if not all(x.is_floating_point() for x in described.values()):
            raise ExportError(
                f"{self.who}: its actor gives only its choice, so the model could not obey Unity's "
                "mask. End it in a QValueModule, or draw from a Categorical."
            )
        size, choices = (described[k].shape[-1] if k in described else 0 for k in ("loc", "logits"))
        branches = getattr(view.actor[-1], "branches", (choices,) if choices else ())
        if (size, branches) != (spec.continuous, spec.branches):
            raise ExportError(
                f"{self.who}: its actor gives {size} continuous actions and the branches "
                f"{branches}, but the env takes {spec.continuous} and {spec.branches}. {remedy}"
            )
        view.find_bounds(entries)
        if size and view.bounds is None and getattr(view.actor[-1], "safe", False):
            raise ExportError(
                f"{self.who}: its actor relies on safe=True to clip its actions, and the model "
                "would not. Use a TanhNormal, a TanhDelta or a TanhModule."
            )

    def find_byte_images(self, keys: list[NestedKey]) -> None:
        """An actor trained on `uint8` images divides by 255 either always or only for that type."""
        if not keys:
            return
        entries = self.view.entries(self.noise())
        images = {key: (entries[key].sigmoid() * 255).to(torch.uint8) for key in keys}
        wanted = _joined(self.view.describe(entries | images))
        for top in (1, 255):
            floats = {key: image * (top / 255) for key, image in images.items()}
            if _agree(_joined(self.view.describe(entries | floats)), wanted):
                self.view.byte_images = keys if top == 255 else []
                return
        raise ExportError(
            f"{self.who}: its actor does integer arithmetic on {keys}, and Unity gives floats. "
            "Have its network begin with `pixels.float() / 255`."
        )

    def check_seats(self) -> None:
        """Unity runs one model on each agent alone, so seats must be alike and independent."""
        (n,), team, strangers = self.seats, self.noise(), self.noise(seed=1)
        before = self.run(team)
        if not before.isfinite().all():
            raise ExportError(f"{self.who}: its actor gives NaN or infinity.")
        for seat in {0, n // 2, n - 1}:
            mixed = {name: theirs.clone() for name, theirs in strangers.items()}
            for name, own in team.items():
                mixed[name][:, seat] = own[:, seat]
            if not _agree(self.run(mixed)[:, seat], before[:, seat]):
                raise ExportError(
                    f"{self.who}: the action of seat {seat} depends on its team-mates' "
                    "observations, and Unity gives a model one agent at a time. Train the actor "
                    "with centralized=False; the critic may stay centralised."
                )
        alike = self.run({name: x[:, :1].expand_as(x) for name, x in team.items()})
        if not _agree(alike, alike[:, :1]):
            raise ExportError(
                f"{self.who}: its seats act differently on the same observation, and Unity runs "
                "one model for all. Train with share_params=True (model.shared_parameters=True in "
                "TorchRL's scripts), or make a group of each behaviour."
            )

    def drop_seats(self) -> None:
        """Leave the seat dimension out of the graph, unless the network insists on it."""
        team = self.noise()
        wanted, alone = self.run(team)[:, 0], {name: x[:, 0] for name, x in team.items()}
        for seats in (None, 1):
            self.view.seats = seats
            # A batch that happens to be as long as the team could pass for it, so try two.
            if all(self._gives(wanted[:rows], alone) for rows in (2, len(wanted))):
                return
        (self.view.seats,) = self.seats

    def _gives(self, wanted: Tensor, inputs: dict[str, Tensor]) -> bool:
        try:
            found = _joined(self.view({name: x[: len(wanted)] for name, x in inputs.items()}))
        except _CANNOT_RUN:
            return False
        return found.shape == wanted.shape and _agree(found, wanted)


def _joined(described: Described) -> Tensor:
    return torch.cat(list(described.values()), -1)


def _agree(found: Tensor, wanted: Tensor) -> bool:
    return torch.allclose(found, wanted, rtol=1e-5, atol=1e-5)
