"""A checkpoint of `mlagents-learn`, under our names. `Change` puts its columns in our order."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchrl_groupstack.errors import DataError
from torchrl_groupstack.learn.config.settings import RewardSignals
from torchrl_groupstack.learn.takeover import records
from torchrl_groupstack.training.networks.distributions import RANGE
from torchrl_groupstack.training.networks.encoders import ENTITY_WIDTH
from torchrl_groupstack.training.specs import AgentSpec
from torchrl_groupstack.vmas.keys import Shape, sensor_keys

State = dict[str, Tensor]

_BODY, _CRITIC, _Q = "network_body._body_endoder.", "Optimizer:critic", "Optimizer:q_network"
_CONVOLUTIONS = {16: "simple", 32: "nature_cnn", 35: "match3"}  # by the first one's channels
_ALIAS = re.compile(r"(?<!observation_encoder\.)processors\.")  # Each sensor is stored twice.
_CONSTANT = re.compile(r"version_number|\w+_(vector|deprecated)")
_NAMES = {  # Each applies to what those before it made.
    r"^network_body\.|^_encoder\.": "backbone.",
    r"^_state_encoder\.": "encoder.",
    r"observation_encoder\.": "encoder.",
    r"(_body_endoder|linear_encoder)\.(seq_)?layers\.": "layers.",
    r"layers\.\d+\.hypernet\.": "hyper.weights.",
    r"lstm\.lstm\.": "memory.lstm.",
    r"(conv_layers|sequential)\.(\d+)(\.layers)?": r"layers.\2",
    r"dense\.(0\.)?": "dense.0.",
    r"x_self_encoder\.seq_layers\.": "entities.own.",
    r"rsa\.": "entities.attention.",
    r"self_attn\.": "attention.",
    r"fc_q\.": "query.",
    r"fc_k\.": "key.",
    r"fc_v\.": "value.",
    r"fc_out\.": "output.",
    r"obs_encoder\.self_ent_encoder\.seq_layers\.0": "seeing",
    r"obs_action_encoder\.self_ent_encoder\.seq_layers\.0": "acting",
    r"_current_max_agents": "most_agents",
    r"action_model\._continuous_distribution\.log_sigma$": "log_scale",
    r"inverse_model_action_encoding\.0\.seq_layers": "inverse_model",
    r"forward_model_next_state_prediction\.0\.seq_layers": "forward_model",
    r"forward_model_next_state_prediction\.1": "forward_model.2",
    r"^_z_sigma": "noise",
    r"^_z_mu_layer": "code",
    r"^_beta": "beta",
    r"^_estimator\.0": "head",
}


def summary(modules: dict[str, Any], path: Path) -> dict[str, Any]:
    """What can be told before the game shows its sensors, with the `modules` under `mlagents`."""
    policy = modules.get("Policy", {})
    layers = [v for k, v in policy.items() if re.fullmatch(rf"{_BODY}\w+\.\d+\.bias", k)]
    if not layers or "memory_size_vector" not in policy:
        raise DataError(
            f"{path} is from mlagents-learn, but from a release before 0.26 or from a plug-in. "
            "Its networks cannot be read, so train anew under another --run-id."
        )
    first = [len(v) for k, v in policy.items() if k.endswith("conv_layers.0.bias")]
    flat = "resnet" if _has(policy, ".sequential.") else "fully_connected"
    numbered = re.fullmatch(r"(.+)-\d+", path.stem)
    return {
        "behavior": numbered[1] if numbered else path.absolute().parent.name,
        "step": int(modules["global_step"][records.STEP_KEY]),
        "trained": any(m["state"] for m in modules.values() if "param_groups" in m),
        "history": [],
        "kept": [],
        "sensor_names": [],
        "policy": {
            "squash": _Q in modules,
            "normalize": _has(policy, ".normalizer."),
            "hidden_units": len(layers[0]),
            "num_layers": len(layers),
            "vis_encode_type": _CONVOLUTIONS.get(first[0], flat) if first else flat,
            "goal_conditioning_type": "hyper" if _has(policy, ".hypernet.") else "none",
            "memory_size": int(policy["memory_size_vector"]),
        },
        "mlagents": modules,
    }


def convert(checkpoint: dict[str, Any], path: Path, game: AgentSpec, learns: bool) -> dict:
    """Add the `spec`, the `parts` and the reward `signals` to a `summary`."""
    modules, step = checkpoint["mlagents"], checkpoint["step"]
    spec = _spec(checkpoint, path, game)
    parts: dict[str, Any] = _networks(modules, spec)
    if learns and "soft_critic" in parts:
        parts["soft_critic"] |= _entropy_coefficients(path.parent, step, spec)
    parts["cloning"] = {"step": step}  # or it would begin again at its full rate
    ratings = records.read_status(path.absolute().parent.parent, "elo")
    if (elo := ratings.get(checkpoint["behavior"])) is not None:
        parts["self_play"] = {"elo": elo, "snapshots": [], "counts": (0, 0)}
    heads = (name for name in modules.get(_CRITIC) or modules.get(_Q, ()))
    named = {found[1] for name in heads if (found := re.search(r"heads\.(\w+)\.bias", name))}
    return checkpoint | {
        "policy": checkpoint["policy"] | {"spec": spec.to_dict()},
        "parts": parts,
        "signals": [name for name in RewardSignals.model_fields if name in named],
    }


def optimizer_state(
    checkpoint: Mapping[str, Any],
    optimizer: torch.optim.Optimizer,
    parts: Mapping[str, Any],
    adapt: Callable[[nn.Module, State], State],
) -> dict[str, Any]:
    """Take Adam's moments along the way that the weights took, into the order of `optimizer`."""
    modules, spec = checkpoint["mlagents"], AgentSpec.from_dict(checkpoint["policy"]["spec"])
    stored = list(_moments(modules))
    step = max(float(moments["step"]) for _, _, moments in stored)
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    places = {weight: index for index, weight in enumerate(weights)}
    state: dict[int, State] = {}
    for kind in ("exp_avg", "exp_avg_sq"):
        as_weights = {name: dict(module) for name, module in modules.items()}
        for name, key, moments in stored:
            as_weights[name][key] = moments[kind]
        networks = _networks(as_weights, spec)
        for name in {"policy", "critic", "soft_critic"} & networks.keys() & parts.keys():
            found = adapt(parts[name], networks[name])
            for key, weight in parts[name].named_parameters():
                if key in found and weight in places:
                    own = state.setdefault(places[weight], {"step": torch.tensor(step)})
                    own[kind] = found[key].contiguous()
    return {"state": state, "param_groups": optimizer.state_dict()["param_groups"]}


def _moments(modules: Mapping[str, Any]) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Give each trained weight's module, key and state. Adam knows it only by its number."""
    holds: dict[str, Any] = dict.fromkeys(("adam", "value_optimizer"), ("Policy", _CRITIC))
    if _Q in modules:
        holds = {"policy_optimizer": ("Policy",), "value_optimizer": (_Q,)}
    for optimizer, names in holds.items():
        keys = [(name, key) for name in names for key in modules.get(name, ()) if _is_weight(key)]
        for index, moments in modules.get(f"Optimizer:{optimizer}", {}).get("state", {}).items():
            if index < len(keys):  # The rest are of SAC's value network.
                yield *keys[index], moments


def _is_weight(key: str) -> bool:
    return not (".normalizer." in key or _ALIAS.search(key))


def _spec(checkpoint: Mapping[str, Any], path: Path, game: AgentSpec) -> AgentSpec:
    policy, units = checkpoint["mlagents"]["Policy"], checkpoint["policy"]["hidden_units"]
    state = {_renamed(key): value for key, value in policy.items()}
    if "backbone.layers.0.weight" in state:
        width = state["backbone.layers.0.weight"].shape[1]
    else:
        width = len(state["backbone.hyper.weights.5.bias"]) // units
    actions = int(policy["continuous_act_size_vector"])
    branches = [len(v) for k, v in policy.items() if re.search(r"branches\.\d+\.bias", k)]
    ranks = {int(found[1]): 3 for k in policy if (found := re.search(r"\.(\d+)\.dense\.", k))}
    ranks |= {int(found[1]): 2 for k in policy if (found := re.search(r"\.(\d+)\.self_ent_", k))}

    exported = records.exported_sensors(path, checkpoint["behavior"], checkpoint["step"])
    guesses = [[(width,)]] if len(game.sensor_shapes) == 1 else []
    for shapes in (*exported, game.sensor_shapes, *guesses):
        if [*filter(all, shapes)] == [*filter(all, game.sensor_shapes)]:  # Empty ones may go.
            shapes, goals = game.sensor_shapes, game.goal_sensors
        else:
            goals = ()
        sizes = [shape[0] if len(shape) == 1 else units for shape in shapes if len(shape) != 2]
        is_alike = ranks == {i: len(shape) for i, shape in enumerate(shapes) if len(shape) > 1}
        if 2 in ranks.values():  # All the lists are pooled into one encoding.
            sizes.append(ENTITY_WIDTH)
        if is_alike and sum(sizes) == width:
            return AgentSpec(shapes, actions, tuple(branches), goals, game.package_version)
    raise DataError(
        f"{path} was not trained on the game's sensors, {list(game.sensor_shapes)}, and only its "
        f"model can tell which it had. Put that .onnx file beside it, as {path.stem}.onnx."
    )


def _networks(modules: Mapping[str, Any], spec: AgentSpec) -> dict[str, State]:
    def network(name: str, prefix: str = "") -> State:
        return _network(_under(modules[name], prefix), spec.sensor_shapes)

    policy = network("Policy")
    parts = {"policy": policy}
    if "values.bias" in policy:  # shared_critic
        parts["critic"] = {kind: policy.pop(f"values.{kind}") for kind in ("weight", "bias")}
    elif _CRITIC in modules:
        critic = parts["critic"] = _with_head(network(_CRITIC))
        if "backbone.most_agents" in critic:
            parts["critic"] = {key.removeprefix("backbone."): v for key, v in critic.items()}
            parts["critic"]["action_scale"] = torch.tensor(RANGE)
    if _Q in modules:  # Ours has no value network, so each Q function is its own slow copy.
        statistics = {key: value for key, value in policy.items() if ".normalizer." in key}
        twins = [_with_head(network(_Q, f"q{n}_network.")) | statistics for n in (1, 2)]
        parts["soft_critic"] = {
            f"{role}.{n}.{key}": value
            for role in ("twins", "targets")
            for n, twin in enumerate(twins)
            for key, value in twin.items()
        }
    if "Module:GAIL" in modules:
        parts["gail"] = {"beta": torch.tensor(0.0)} | network("Module:GAIL")
    if "Module:RND-pred" in modules:
        roles = {"predictor.": "Module:RND-pred", "target.": "Module:RND-target"}
        bodies = {role: _under(network(name), "backbone.") for role, name in roles.items()}
        parts["rnd"] = {role + k: v for role, body in bodies.items() for k, v in body.items()}
    if "Module:Curiosity" in modules:
        state = parts["curiosity"] = network("Module:Curiosity") | {"trained": torch.tensor(True)}
        # It saw PPO's raw samples, and ours sees the actions that the game gets.
        scale, start = (1 if _Q in modules else RANGE), len(state["forward_model.2.bias"])
        state["forward_model.0.weight"][:, start : start + spec.continuous] *= scale
        for kind in ("weight", "bias"):
            state[f"inverse_model.2.{kind}"][: spec.continuous] /= scale
    return parts


def _network(stored: State, shapes: Sequence[Shape]) -> State:
    kept = (key for key in stored if not (_CONSTANT.fullmatch(key) or _ALIAS.search(key)))
    state = {_renamed(key): stored[key].clone() for key in kept}
    if "log_scale" in state:
        state["log_scale"] = state["log_scale"][0]
    for key in [key for key in state if re.search(r"layers\.\d+\.bias$", key)]:
        if key.replace("bias", "weight") not in state:
            state[re.sub(r"layers\.\d+\.bias$", "hyper.bias", key)] = state.pop(key)
    for kind in ("weight", "bias"):
        _join(state, f"head.{kind}", rf"action_model\..*\.{kind}")
        _join(state, f"inverse_model.2.{kind}", rf"\w+_action_prediction\.{kind}")
        heads = (rf"value_heads\..*\.{name}\.{kind}" for name in RewardSignals.model_fields)
        _join(state, f"values.{kind}", *heads)
    for prefix in {key.partition("processors.")[0] for key in state if "processors." in key}:
        _move_sensors(state, prefix, shapes)
    return state


def _move_sensors(state: State, prefix: str, shapes: Sequence[Shape]) -> None:
    """Unity has a module for each sensor, and we have one for each kind of sensor."""
    vectors, lists = [], 0
    for position, (key, shape) in enumerate(zip(sensor_keys(shapes), shapes, strict=True)):
        start = f"{prefix}processors.{position}."
        own = {name: state.pop(start + name) for name in _under(state, start)}
        if own and len(shape) == 1:
            vectors += [_under(own, "normalizer.")] if all(shape) else []
        elif len(shape) == 3:
            state |= {f"{prefix}images.{key}.{name}": value for name, value in own.items()}
        elif own:  # One layer reads the agent's own embedding and then the row.
            weight, bias = own.values()
            halves = {"row": weight[:, -shape[1] :], "own": weight[:, : -shape[1]]}
            halves = {name: half for name, half in halves.items() if half.numel()}
            for name, half in halves.items():
                state[f"{prefix}entities.from_{name}.{lists}.weight"] = half
                state[f"{prefix}entities.from_{name}.{lists}.bias"] = bias / len(halves)
            lists += 1
    if vectors:
        count = vectors[0]["normalization_steps"]
        variance = torch.cat([each["running_variance"] for each in vectors]) / count
        statistics = {
            "count": count - 1,
            "mean": torch.cat([each["running_mean"] for each in vectors]),
            "variance": (variance - 1e-8).clamp_min(0),  # which ours adds again
            "limit": torch.tensor(5.0),
        }
        state |= {f"{prefix}normalizer.{name}": value for name, value in statistics.items()}


def _entropy_coefficients(folder: Path, step: int, spec: AgentSpec) -> State:
    """Unity's checkpoint forgets them, but its statistics have them."""
    kinds = ["Continuous"] if spec.continuous else []
    kinds += ["Discrete"] * len(spec.branches)
    logged = records.last_scalars(folder, step)
    alphas = torch.tensor([logged.get(f"Policy/{kind} Entropy Coeff", 0.0) for kind in kinds])
    if spec.continuous and spec.branches:
        # Unity's policy loss then counts each branch's Q twice, and ours their mean once.
        alphas /= 2
        alphas[0] /= len(spec.branches)
    return {"log_alpha": alphas.log()} if (alphas > 0).all() else {}


def _renamed(key: str) -> str:
    for theirs, ours in _NAMES.items():
        key = re.sub(theirs, ours, key)
    return key


def _join(state: State, name: str, *patterns: str) -> None:
    if keys := [key for pattern in patterns for key in state if re.fullmatch(pattern, key)]:
        state[name] = torch.cat([state.pop(key) for key in keys])


def _with_head(critic: State) -> State:
    return {re.sub(r"^values\.", "head.", key): value for key, value in critic.items()}


def _under(state: State, prefix: str) -> State:
    return {key.removeprefix(prefix): v for key, v in state.items() if key.startswith(prefix)}


def _has(state: State, text: str) -> bool:
    return any(text in key for key in state)
