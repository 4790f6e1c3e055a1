"""Flat keys, for single-agent trainers."""

from torchrl.data import Composite
from torchrl.envs import Compose, EnvBase, RemoveEmptySpecs, RenameTransform

from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.stacking.unstack import UnstackAgents
from torchrl_groupstack.training.specs import read_specs


def flat_keys(env: EnvBase) -> EnvBase:
    """Append the transforms that move an env's only seat to the root, as in a single-agent env.

    The sensors, `action`, `action_mask`, `mask` and `reward` move, and lose the seat dimension.
    The seat's other entries are under `(group, "seat")`. Give `make_actor`, `make_critic` and
    `export_onnx` None as the group.

    Args:
        env: an env with the VMAS keys, and one agent in each area.

    Raises:
        LayoutError: if the env has several groups or seats, or its keys are flat already.

    Examples:
        >>> from torchrl_groupstack import make_unity_env
        >>> from torchrl_groupstack.standin import LocalEnvironment
        >>> env = flat_keys(make_unity_env(LocalEnvironment("ball")))
        >>> env.action_key, env.reward_key, env.reset()["observation"].shape
        ('action', 'reward', torch.Size([12, 8]))
        >>> env.close()
    """
    acts = env.full_action_spec
    if "action" in acts:
        raise LayoutError("The env's keys are flat already, so use it as it is.")
    groups = {name: read_specs(env, name) for name in acts.keys()}  # noqa: SIM118
    seats = {name: specs.n_agents for name, specs in groups.items()}
    if sum(seats.values()) != 1:
        remedy = (
            "Train each group with its own make_actor."
            if len(seats) > 1
            else "A Unity env gives each agent an area of its own with areas='agents' and no "
            "spare_seats."
        )
        raise LayoutError(f"Flat keys hold one agent, but an area's seats are {seats}. {remedy}")
    ((group, specs),) = groups.items()
    outputs = [*specs.sensors, *sorted({"action_mask", "mask"} & set(specs.entries)), "reward"]
    hybrid = isinstance(acts[group, "action"], Composite)
    actions = [("action", "continuous"), ("action", "discrete")] if hybrid else [("action",)]
    seat = (group, "seat")
    rename = RenameTransform(
        [(*seat, key) for key in outputs], outputs, [(*seat, *key) for key in actions], actions
    )
    unstack = UnstackAgents({group: ["seat"]})
    return env.append_transform(Compose(unstack, rename, RemoveEmptySpecs()))
