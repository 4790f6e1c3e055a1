"""Loading a checkpoint into a trainee, and saying what was kept and what was not."""

import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from torchrl_groupstack.errors import DataError
from torchrl_groupstack.learn.config.settings import NetworkSettings, RewardSignals
from torchrl_groupstack.learn.run.files import results
from torchrl_groupstack.learn.run.files.storage import read_checkpoint
from torchrl_groupstack.learn.run.trainee import Trainee
from torchrl_groupstack.learn.takeover import conversion, records
from torchrl_groupstack.learn.takeover.growth import Change, Layout
from torchrl_groupstack.training.files import last_written
from torchrl_groupstack.training.specs import AgentSpec
from torchrl_groupstack.unity.link.pixel_order import scrambles

RESUME_ONLY = ("replay", "self_play", "cloning")

log = logging.getLogger(__name__)


def load_into(trainee: Trainee, checkpoint: dict[str, Any], path: Path, resume: bool) -> None:
    """To resume or to play, the policy must fit. A new run takes whatever it can."""
    learns, is_unitys = trainee.learner is not None, "mlagents" in checkpoint
    must_fit = resume or not learns
    if is_unitys:
        checkpoint = conversion.convert(checkpoint, path, trainee.policy.spec, learns)
        _warn_of_images(trainee)
        if resume and learns:
            _say_what_is_lost(trainee, path)
    change, states = _change(checkpoint, trainee), checkpoint["parts"]
    if differences := "; ".join(change.differences):
        if must_fit:
            raise _misfit(path, differences)
        lines = "".join(f"\n  {line}" for line in change.describe())
        log.warning("%s has changed since %s:%s", trainee.name, path, lines)
    if (network := checkpoint["policy"].get("network")) != trainee.policy.settings.get("network"):
        log.warning("%s has another network_settings.network: %s.", path, network or "none")

    parts = {k: part for k, part in trainee.parts().items() if resume or k not in RESUME_ONLY}
    kept, afresh = [], []
    # An optimiser goes last, since loading may change the shapes of its weights.
    for name, part in sorted(parts.items(), key=lambda item: isinstance(item[1], Optimizer)):
        layers = []
        try:
            if isinstance(part, nn.Module):
                layers = _load_weights(part, change.adapt(part, states[name]))
            elif isinstance(part, Optimizer):
                if differences:
                    raise ValueError("its moments are of other inputs and outputs")
                if is_unitys and name in ("optimizer", "sac_optimizer") and checkpoint["trained"]:
                    states[name] = conversion.optimizer_state(checkpoint, part, parts, change.adapt)
                _load_optimizer(part, states[name])
            elif name == "replay" and name not in states:  # It may be as large as the memory.
                own_file = last_written(path.with_name(results.REPLAY))
                part.load_state_dict(read_checkpoint(own_file, results.FORMAT, mmap=True)[name])
            else:
                part.load_state_dict(states[name])
        except (KeyError, RuntimeError, ValueError) as error:
            if name == "policy":
                raise
            afresh.append(f"{name} ({error})" if isinstance(error, DataError) else name)
            continue
        if layers and name == "policy" and must_fit:
            settings = (f"{k}: {value}" for k, value in checkpoint["policy"].items() if k != "spec")
            raise _misfit(path, f"it has {', '.join(settings)}")
        kept.append(f"the rest of the {name}" if layers else name)
        if layers:
            afresh.append(f"the {name}'s {', '.join(layers)}")

    if not learns:
        return
    if is_unitys or differences or afresh:
        log.info("%s keeps these of %s: %s.", trainee.name, path, ", ".join(kept))
    if afresh:
        message = "%s starts these afresh, since the file lacks them or they do not fit: %s."
        log.warning(message, trainee.name, "; ".join(afresh))
    if unused := [name for name in states if name not in (*parts, *RESUME_ONLY)]:
        log.info("%s has no use for these: %s.", trainee.name, ", ".join(unused))


def check_network(checkpoint: Mapping[str, Any], path: Path, now: NetworkSettings) -> None:
    """Refuse what cannot be resumed whatever the game's sensors are."""
    stored = checkpoint["policy"]
    if now.network or stored.get("network"):
        return
    for key in ("hidden_units", "num_layers", "memory_size"):
        wanted = now.arguments()[key]
        if max(stored[key], 1) != max(wanted, 1):  # A num_layers of 0 gives one layer.
            raise _misfit(path, f"it has {key}: {stored[key]}, not {wanted}")


def _warn_of_images(trainee: Trainee) -> None:
    """Whether mlagents-learn misread an image depends on its compression, which is not stored."""
    spec = trainee.policy.spec
    for shape, name in zip(spec.sensor_shapes, trainee.sensor_names, strict=False):
        if len(shape) != 3:
            continue
        text = (
            "If %r %s, mlagents-learn trained on %s. It is now as in Unity's inference, so %s "
            "will play worse until it has learnt it anew."
        )
        if shape[0] > 1 and scrambles(spec.package_version or ""):
            fault = "its pixels in the wrong order"
            log.warning(text, name, "has the Compression Type None", fault, trainee.name)
        has_one_channel = shape[0] == 1 or name.startswith(f"StackingSensor_size{shape[0]}_")
        if has_one_channel and not re.search("camera|rendertexture", name, re.I):
            fault = "a third of its values"
            log.warning(text, name, "is a grid sensor that sends PNGs", fault, trainee.name)


def _say_what_is_lost(trainee: Trainee, path: Path) -> None:
    if not (status := path.parent.parent / records.STATUS).exists():
        log.warning("There is no %s, so any lessons and Elo ratings start afresh.", status)
    if trainee.lineage:
        log.warning("%s has no past opponents yet: mlagents-learn saves none.", trainee.name)
    if trainee.settings.trainer_type == "sac":
        log.warning("%s starts with an empty replay buffer.", trainee.name)


def _change(checkpoint: Mapping[str, Any], trainee: Trainee) -> Change:
    now = list(trainee.settings.reward_signals.given())
    # Ours do not list their signals. Each that is learnt is a part, and `extrinsic` seldom goes.
    known = [*checkpoint["parts"], "extrinsic"] if "extrinsic" in now else checkpoint["parts"]
    signals = checkpoint.get("signals", [n for n in RewardSignals.model_fields if n in known])
    spec = AgentSpec.from_dict(checkpoint["policy"]["spec"])
    before = Layout(spec, checkpoint["sensor_names"], signals, "mlagents" in checkpoint)
    return Change(before, Layout(trainee.policy.spec, trainee.sensor_names, now))


def _misfit(path: Path, how: str) -> DataError:
    return DataError(
        f"{path} was trained with other sensors, actions or network_settings: {how}. Put them "
        "back, or start a new --run-id with --initialize-from, which keeps the layers that fit."
    )


def _load_weights(part: nn.Module, state: dict[str, Any]) -> list[str]:
    """Load what fits, and name the layers that do not, or that only one side has."""
    with suppress(RuntimeError):  # Some layers take their shapes from the state.
        part.load_state_dict(state, strict=False)
    for key, value in part.state_dict().items():
        if torch.is_tensor(value) and key in state and state[key].shape != value.shape:
            del state[key]
    missing, unexpected = part.load_state_dict(state, strict=False)
    return list(dict.fromkeys(key.rpartition(".")[0] or key for key in missing + unexpected))


def _load_optimizer(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """torch would take moments of any shape, and the old learning rate over the file's."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    if len(weights) != sum(len(group["params"]) for group in state["param_groups"]):
        raise ValueError("it has other weights")
    for index, moments in state["state"].items():
        if moments["exp_avg"].shape != weights[index].shape:
            raise ValueError("its weights have other shapes")
    groups = optimizer.state_dict()["param_groups"]
    # The recipe's factor on the rate. One that was steered down stays down. A higher one would
    # be too much for a rate that has been raised in the file.
    if "gain" in groups[0]:
        groups[0]["gain"] = min(state["param_groups"][0].get("gain", 1.0), 1.0)
    optimizer.load_state_dict(state | {"param_groups": groups})
