"""From a TorchRL actor to its view, after checking that Unity could run it on one agent alone."""

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import NestedKey, TensorDict
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torch.distributions import Categorical, Distribution, Independent, Normal, OneHotCategorical
from torchrl.envs import EnvBase
from torchrl.modules import Delta, QValueModule, TanhDelta, TanhNormal

from torchrl_groupstack._torchrl import is_open
from torchrl_groupstack.errors import ExportError
from torchrl_groupstack.training.export.contract import Tensors, View, noise
from torchrl_groupstack.training.export.modules import DRAWS, acting_modules, action_key
from torchrl_groupstack.training.groups.actor import RecurrentHeads, Sampler
from torchrl_groupstack.training.networks.distributions import FORBIDDEN
from torchrl_groupstack.training.routes import Route, find_routes, flattened_branches, holds_bytes
from torchrl_groupstack.training.specs import AgentSpec, key_in, own_attribute, read_specs
from torchrl_groupstack.vmas.keys import Shape

_ROWS = 5  # of noise, in each trial
_UNEQUAL_BOUNDS = "its seats have different action bounds. Put them in separate groups."
_UNEQUAL_STATISTICS = (
    "the env normalises its seats or areas by different statistics. Train without that: an actor "
    "from make_actor keeps one set, through update_normalization."
)


class ActorView(View):
    """An actor's `acting_modules`, behind the routes by which its env prepares what it reads.

    It tries the actor on noise, with all its seats, to see what it does.

    Attributes:
        shapes: those of one agent's inputs, by name.
        routes: for each key that the actor reads, its input's name and one agent's scalings.
        team: the actor's own seat dimension, which flat keys lack.
        seats: how many seats `forward` repeats each agent over, or None for no seat dimension.
        byte_images: the entries that the actor itself expects to run from 0 to 255.
        bounds: the range into which the actor squashes its actions, if it does.
    """

    def __init__(
        self, actor: TensorDictModuleBase, env: EnvBase | AgentSpec, group: str | None
    ) -> None:
        super().__init__()
        self.actor: Any = acting_modules(actor, group)
        self.group, self.greedy = group, isinstance(self.actor[-1], QValueModule)
        self.seats: int | None = None
        self.byte_images: list[NestedKey] = []
        if isinstance(env, EnvBase):
            n_agents = read_specs(env, group).n_agents
            routes = find_routes(env, group, self.actor.in_keys)
            self.spec, home = _unitys_agent(env, group, routes)
            self.flattened = flattened_branches(env, home)
        elif isinstance(self.actor[-1], Sampler):
            self.spec, home, n_agents = env, group, self.actor[-1].n_agents
            routes = {key: Route(key, []) for key in self.actor.in_keys}
        else:
            raise ExportError("an actor that make_actor did not build needs its env.")
        self.team: Shape = () if group is None else (n_agents,)
        self._connect(routes, home)

        self.noise = noise(self.shapes, (_ROWS, *self.team))
        self._check_actions()
        self.bounds = self._find_bounds()
        if isinstance(env, EnvBase):
            unscaled = [key for key, route in routes.items() if not route.scalings]
            self.byte_images = self._needs_bytes([key for key in unscaled if holds_bytes(env, key)])
        if self.team:
            self._check_seats()
            self._drop_seats()

    def forward(self, inputs: Tensors) -> Tensors:
        if self.seats is None:
            return self._describe(self._entries(inputs))
        seated = {name: torch.cat([x.unsqueeze(1)] * self.seats, 1) for name, x in inputs.items()}
        return {name: x[:, 0] for name, x in self._describe(self._entries(seated)).items()}

    def to_env(self, raw: Tensor) -> Tensor:
        if self.bounds is None:
            return raw
        low, high = self.bounds
        return raw.tanh() * ((high - low) / 2) + (high + low) / 2

    def _connect(self, routes: dict[NestedKey, Route], home: str | None) -> None:
        """Check that Unity's inputs lead to all that the actor reads, and fit the routes."""
        self.shapes = self.spec.sensors
        if self.spec.branches:
            self.shapes["action_mask"] = (sum(self.spec.branches),)
        names = {key_in(home, name): name for name in self.shapes}
        for module in self.actor.modules():
            if isinstance(module, RecurrentHeads):
                self.memory_size = module.memory_size
                self.shapes["memory"] = (self.memory_size,)
                names[key_in(self.group, "memory")] = "memory"
        if missing := [key for key, route in routes.items() if route.source not in names]:
            raise ExportError(
                f"it reads {missing}, but Unity would give it only {list(names)}. Check the group "
                "and the env; an actor with a state needs make_actor's memory_size."
            )
        self.routes = {}
        for key, (source, scalings) in routes.items():
            shape = self.shapes[names[source]]
            fitted = [[_for_one(x, shape, _UNEQUAL_STATISTICS) for x in pair] for pair in scalings]
            self.routes[key] = names[source], fitted

    def _entries(self, inputs: Tensors) -> dict[NestedKey, Tensor]:
        """Give what the actor reads, under its own keys."""
        entries = {}
        for key, (name, scalings) in self.routes.items():
            x = inputs[name] > 0.5 if name == "action_mask" else inputs[name]
            for loc, scale in scalings:
                x = (x - loc) / scale
            entries[key] = x * 255 if key in self.byte_images else x
        return entries

    def _run_body(self, entries: dict[NestedKey, Tensor]) -> TensorDict:
        data = TensorDict(entries)
        for module in self.actor.module[:-1]:
            data = module(data)
        return data

    def _describe(self, entries: dict[NestedKey, Tensor]) -> Tensors:
        """Run the actor, on entries with or without a seat dimension."""
        last, data = self.actor[-1], self._run_body(entries)
        if isinstance(last, Sampler):
            keys = {name: key_in(self.group, name) for name in ("loc", "scale", "logits")}
            described = {name: data[key] for name, key in keys.items() if key in last.in_keys}
        elif isinstance(last, DRAWS):
            described = _parameters(last.get_dist(data))
        elif isinstance(last, QValueModule):
            # However low a value is, it must stay above those that Unity's mask forbids.
            described = {"logits": last(data)[last.action_value_key].clamp(min=FORBIDDEN / 2)}
        else:
            described = {"loc": last(data)[action_key(last, self.group)]}
        if self.memory_size:
            described["memory"] = data["next", key_in(self.group, "memory")]
        return described

    def _check_actions(self) -> None:
        """The model's constants come from the specs, so the actor must act as they say."""
        spec, remedy = self.spec, "Pass the env and the group that it was trained on."
        try:
            described = self(self.noise)
        except (RuntimeError, IndexError) as error:
            raise ExportError(f"it cannot read {spec.sensors} ({error}). {remedy}") from error
        if not all(x.is_floating_point() for x in described.values()):
            raise ExportError(
                "it gives only its choice, so the model could not obey Unity's mask. End it in a "
                "QValueModule, or draw from a Categorical."
            )
        size = described["loc"].shape[-1] if "loc" in described else 0
        one_branch = (described["logits"].shape[-1],) if "logits" in described else ()
        branches = getattr(self.actor[-1], "branches", one_branch)
        if (size, branches) != (spec.continuous, spec.branches):
            raise ExportError(
                f"it gives {size} continuous actions and the branches {branches}, but the env "
                f"takes {spec.continuous} and {spec.branches}. {remedy}"
            )

    def _find_bounds(self) -> Tensor | None:
        last, size = self.actor[-1], self.spec.continuous
        ends: Any = None
        if isinstance(last, Sampler):
            ends = last.bounds
        elif isinstance(last, DRAWS):
            dist = last.get_dist(self._run_body(self._entries(self.noise)))
            if isinstance(dist, TanhNormal | TanhDelta):
                ends = dist.low, dist.high
        if ends is None:
            if size and getattr(last, "safe", False):
                raise ExportError(
                    "it relies on safe=True to clip its actions, and the model would not. Use a "
                    "TanhNormal, a TanhDelta or a TanhModule."
                )
            return None
        bounds = torch.stack([_for_one(end, (size,), _UNEQUAL_BOUNDS) for end in ends])
        if is_open(bounds).any():
            raise ExportError(
                "some of its actions are bounded and others are not. Bound them all; Unity's run "
                "from -1 to 1."
            )
        # The scripts give each seat's bounds, which would bring the seats into the graph.
        options = getattr(last, "distribution_kwargs", {})
        for name, end in zip(("low", "high"), bounds, strict=True):
            if name in options:
                options[name] = end
        return bounds

    def _needs_bytes(self, keys: list[NestedKey]) -> list[NestedKey]:
        """An actor trained on `uint8` images divides by 255 either always or only for that type."""
        if not keys:
            return []
        entries = self._entries(self.noise)
        images = {key: (entries[key].sigmoid() * 255).to(torch.uint8) for key in keys}
        wanted = _joined(self._describe(entries | images))
        for divisor, scaled_up in ((255, []), (1, keys)):
            floats = {key: image / divisor for key, image in images.items()}
            if _agree(_joined(self._describe(entries | floats)), wanted):
                return scaled_up
        raise ExportError(
            f"it does integer arithmetic on {keys}, and Unity gives floats. Have its network begin "
            "with `pixels.float() / 255`."
        )

    def _check_seats(self) -> None:
        """Unity runs one model on each agent alone, so seats must be alike and independent."""
        (n,), together = self.team, _joined(self(self.noise))
        if not together.isfinite().all():
            raise ExportError("it gives NaN or infinity.")
        for seat in {0, n // 2, n - 1}:
            alone = _joined(self({name: x[:, [seat] * n] for name, x in self.noise.items()}))
            if not _agree(alone, alone[:, [seat] * n]):
                raise ExportError(
                    "its seats act differently on the same observation, and Unity runs one model "
                    "for all. Train with share_params=True (model.shared_parameters=True in "
                    "TorchRL's scripts), or make a group of each behaviour."
                )
            if not _agree(alone[:, seat], together[:, seat]):
                raise ExportError(
                    f"the action of seat {seat} depends on its team-mates' observations, and Unity "
                    "gives a model one agent at a time. Train the actor with centralized=False; "
                    "the critic may stay centralised."
                )

    def _drop_seats(self) -> None:
        """Leave the seat dimension out of the graph, unless the network insists on it."""
        wanted = _joined(self(self.noise))[:, 0]

        def acts_alike(rows: int) -> bool:
            try:
                found = self({name: x[:rows, 0] for name, x in self.noise.items()})
                return _agree(_joined(found), wanted[:rows])
            except (RuntimeError, ValueError, IndexError):
                return False

        for seats in (None, 1, *self.team):
            self.seats = seats
            # A batch that happens to be as long as the team could pass for it, so try two.
            if acts_alike(2) and acts_alike(_ROWS):
                return


def _unitys_agent(
    env: EnvBase, group: str | None, routes: dict[NestedKey, Route]
) -> tuple[AgentSpec, str | None]:
    """Give the agent with the sensors that Unity has, and the group that they first appear in."""
    specs, shapes = read_specs(env, group), own_attribute(env, "sensor_shapes")
    if not isinstance(shapes, Mapping):
        raise ExportError(
            "the env does not say how its observations divide into sensors. If it wraps an env "
            "from as_vmas or make_unity_env, pass that one, with the same transforms. Else wrap it "
            "in as_vmas first."
        )
    homes = {group, *(route.source[0] for route in routes.values())} & shapes.keys()
    if len(homes) != 1:
        raise ExportError(f"its sensors must come from one of the groups {list(shapes)}.")
    (home,) = homes
    if (home, "valid") in env.observation_spec.keys(True):
        raise ExportError(
            "it is padded, so the model would not fit each agent's own sensors and actions. Train "
            "without pad=True."
        )
    version = own_attribute(env, "package_version")
    return AgentSpec(shapes[home], specs.continuous, specs.branches, (), version), home


def _for_one(values: Tensor | float, shape: Shape, problem: str) -> Tensor:
    """Drop the dimensions for seats and areas, given one agent's shape."""
    values = torch.as_tensor(values).detach().cpu().float()
    rows = values.expand(torch.broadcast_shapes(values.shape, shape)).reshape(-1, *shape)
    if (rows != rows[0]).any():
        raise ExportError(f"Unity runs one model for all agents, but {problem}")
    return rows[0].clone()


def _parameters(dist: Distribution) -> Tensors:
    if isinstance(dist, Categorical | OneHotCategorical):
        return {"logits": dist.logits}
    if isinstance(dist, TanhNormal):
        return {"loc": dist.loc, "scale": dist.scale}
    if isinstance(dist, Independent) and isinstance(dist.base_dist, Normal):
        return {"loc": dist.base_dist.loc, "scale": dist.base_dist.scale}
    if isinstance(dist, TanhDelta):
        return {"loc": dist.base_dist.param}
    if isinstance(dist, Delta):
        return {"loc": dist.param}
    raise ExportError(
        f"it draws from a {type(dist).__name__}. Use make_actor, or a TanhNormal, "
        "IndependentNormal, TanhDelta, Categorical or MaskedCategorical."
    )


def _joined(described: Tensors) -> Tensor:
    return torch.cat(list(described.values()), -1)


def _agree(found: Tensor, wanted: Tensor) -> bool:
    return found.shape == wanted.shape and torch.allclose(found, wanted, rtol=1e-5, atol=1e-5)
