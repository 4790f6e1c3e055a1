"""Write the model, after checking that Unity can run the policy and that the model matches it."""

import io
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict.nn import ProbabilisticTensorDictSequential
from torchrl.envs import EnvBase

from torchrl_groupstack._imports import needs_extra
from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.training.export.policy import UnityPolicy, squash
from torchrl_groupstack.training.export.scaling import scalings
from torchrl_groupstack.training.specs import GroupSpecs, read_specs
from torchrl_groupstack.vmas.keys import sensor_keys

_OPSETS = range(9, 16)  # Unity's inference engine documents 7 to 15, and its trainer writes 9.
_MODEL_VERSION = 3


def export_onnx(
    actor: ProbabilisticTensorDictSequential,
    env: EnvBase,
    group: str,
    path: str | os.PathLike[str],
    *,
    opset: int = 9,
) -> None:
    """Write an actor as an ONNX model for the Model field of Unity's Behavior Parameters.

    Normalisation goes into the graph, whether it is the actor's own or an `ObservationNorm` or
    `VecNormV2` on `env`. The model is run against the actor before it is written.

    Args:
        actor: from `make_actor`, or a `ProbabilisticActor` over the group's sensors. It is not
            changed.
        env: the env that the actor was trained on. It is not stepped, and may be closed.
        group: the group that the actor acts for.
        path: the file to write. Missing folders are made.
        opset: the ONNX opset, from 9 to 15. Raise it if your network needs newer operators.

    Raises:
        LayoutError: if Unity cannot run the policy, because it reads team-mates or entries that
            are not sensors, or differs between seats; or if the actor does not fit the env.
        MissingExtraError: without the `onnx` extra.

    Examples:
        >>> import tempfile
        >>> from torchrl.envs import VmasEnv
        >>> from torchrl_groupstack import as_vmas
        >>> from torchrl_groupstack.training import make_actor
        >>> env = as_vmas(VmasEnv("balance", num_envs=2))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     export_onnx(make_actor(env, "agents"), env, "agents", f"{folder}/balance.onnx")
    """
    with needs_extra("onnx"):
        import onnx
        import onnxruntime  # noqa: F401
    if opset not in _OPSETS:
        raise LayoutError(f"opset must be from 9 to 15 for Unity to load the model, not {opset}.")
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        policy = _as_unity_policy(actor, env, group)
        _check_actions(policy)
        _check_seats(policy)
        model = onnx.load_from_string(_trace(policy, opset))
        _complete(model.graph, policy)
        onnx.checker.check_model(model)
        content = model.SerializeToString()
        _check_model(content, policy)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)


def _as_unity_policy(actor: Any, env: EnvBase, group: str) -> UnityPolicy:
    specs, shapes = read_specs(env, group), getattr(env, "sensor_shapes", None)
    if not isinstance(shapes, Mapping):
        raise LayoutError(
            "The env does not say how its observations divide into sensors. Export from an env "
            "made by as_vmas, UnityGroupEnv or parallel_unity."
        )
    if not isinstance(actor, ProbabilisticTensorDictSequential):
        raise LayoutError(
            f"Cannot export a {type(actor).__name__}. Pass one group's actor, from make_actor or "
            "ProbabilisticActor."
        )
    if "valid" in env.observation_spec[group]:
        raise LayoutError(
            f"Cannot export {group!r}: it is padded, so the model would not fit each agent's own "
            "sensors and actions. Train without pad=True."
        )
    given = {(group, key) for key in sensor_keys(shapes[group])}
    steps = scalings(env, group, set(actor.in_keys))
    available = given | {(group, "action_mask")} | {target for _, target, *_ in steps}
    wanted = [*actor.in_keys, *(source for source, *_ in steps)]
    if missing := [key for key in wanted if key not in available]:
        raise LayoutError(
            f"Cannot export {group!r}: its actor reads {missing}, but Unity gives a model only the "
            f"agent's own sensors, {sorted(given)}, and its action mask."
        )
    return UnityPolicy(actor, group, specs, shapes[group], steps)


def _check_actions(policy: UnityPolicy) -> None:
    """The model's constants come from the env, so the actor must act as the env's specs say."""
    specs, problem = policy.specs, f"Cannot export {policy.group!r}: its actor"
    remedy = "Pass the env and the group that it was trained on."
    try:
        described = policy.parameters_for(policy.example(2, specs.n_agents))
    except (RuntimeError, IndexError) as error:
        raise LayoutError(f"{problem} cannot read {policy.inputs} ({error}). {remedy}") from error
    size, choices = (described[k].shape[-1] if k in described else 0 for k in ("loc", "logits"))
    sampler = policy.actor[-1]
    branches = getattr(sampler, "branches", (choices,) if choices else ())
    if (size, branches) != (specs.continuous, specs.branches):
        raise LayoutError(
            f"{problem} gives {size} continuous actions and the branches {branches}, but the env "
            f"takes {specs.continuous} and {specs.branches}. {remedy}"
        )
    if size and "low" not in described and getattr(sampler, "safe", False):
        raise LayoutError(
            f"{problem} relies on safe=True to clip its actions, and the model would not. "
            "Use a TanhNormal."
        )


def _check_seats(policy: UnityPolicy) -> None:
    """Unity runs one model on each agent alone, so no seat may affect or differ from another."""
    n, group = policy.specs.n_agents, policy.group

    def run(inputs: list[torch.Tensor]) -> torch.Tensor:
        described = policy.parameters_for(inputs)
        return torch.cat([described[k] for k in ("loc", "scale", "logits") if k in described], -1)

    team, strangers = policy.example(4, n), policy.example(4, n, seed=1)
    before = run(team)
    if not before.isfinite().all():
        raise LayoutError(f"Cannot export {group!r}: its actor gives NaN or infinity.")
    for seat in {0, n // 2, n - 1}:
        mixed = [theirs.clone() for theirs in strangers]
        for x, own in zip(mixed, team, strict=True):
            x[:, seat] = own[:, seat]
        if not torch.allclose(run(mixed)[:, seat], before[:, seat], atol=1e-6):
            raise LayoutError(
                f"Cannot export {group!r}: the action of seat {seat} depends on its team-mates' "
                "observations, and Unity gives a model one agent at a time. Train a decentralised "
                "actor; the critic may stay centralised."
            )
    alike = run([x[:, :1].expand_as(x) for x in team])
    if not torch.allclose(alike, alike[:, :1], atol=1e-5):
        raise LayoutError(
            f"Cannot export {group!r}: its seats act differently on the same observation, and "
            "Unity runs one model for all. Share the parameters, or make a group of each behaviour."
        )


def _trace(policy: UnityPolicy, opset: int) -> bytes:
    example, file = tuple(policy.example(2)), io.BytesIO()
    outputs = list(policy(*example))
    try:
        with warnings.catch_warnings():
            # The tracer warns of every check on a value. _check_model finds out if one mattered.
            warnings.simplefilter("ignore")
            torch.onnx.export(
                policy,
                example,
                file,  # type: ignore[arg-type]
                input_names=list(policy.inputs),
                output_names=outputs,
                dynamic_axes={name: {0: "batch"} for name in [*policy.inputs, *outputs]},
                opset_version=opset,
                dynamo=False,  # the newer exporter starts at opset 18
            )
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise LayoutError(
            f"Cannot export {policy.group!r} with opset={opset}: {cause} Unity reads up to "
            "opset=15; beyond that, change the network."
        ) from error
    return file.getvalue()


def _constants(specs: GroupSpecs) -> dict[str, list[Any]]:
    constants: dict[str, list[Any]] = {"version_number": [_MODEL_VERSION], "memory_size": [0]}
    if specs.continuous:
        constants["continuous_action_output_shape"] = [specs.continuous]
    if specs.branches:
        constants["discrete_action_output_shape"] = [specs.branches]
    return constants


def _complete(graph: Any, policy: UnityPolicy) -> None:
    """Declare every input and shape, even those that tracing dropped, and add the constants."""
    from onnx import TensorProto, helper, numpy_helper

    declare, specs = helper.make_tensor_value_info, policy.specs
    outputs = [
        declare(out.name, TensorProto.FLOAT, ["batch", specs.continuous])
        if "continuous" in out.name
        else declare(out.name, TensorProto.INT64, ["batch", len(specs.branches)])
        for out in graph.output
    ]
    for name, values in _constants(specs).items():
        array = np.array(values, np.float32)
        graph.initializer.append(numpy_helper.from_array(array, f"{name}.value"))
        graph.node.append(helper.make_node("Identity", [f"{name}.value"], [name], name))
        outputs.append(declare(name, TensorProto.FLOAT, array.shape))
    del graph.input[:], graph.output[:]
    graph.input.extend(
        declare(name, TensorProto.FLOAT, ["batch", *shape]) for name, shape in policy.inputs.items()
    )
    graph.output.extend(outputs)


def _check_model(content: bytes, policy: UnityPolicy) -> None:
    """Tracing freezes branches and sizes in silence, so try other inputs and batch sizes."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    problem = f"The exported model of {policy.group!r} does not match its actor"
    remedy = "The network must not branch on its input, nor depend on the batch."
    zeros = [torch.zeros_like(x) for x in policy.example(1)]
    for inputs in (zeros, policy.example(1, seed=1), policy.example(7, seed=2)):
        feed = {name: x.numpy() for name, x in zip(policy.inputs, inputs, strict=True)}
        try:
            session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
            names = [output.name for output in session.get_outputs()]
            found = dict(zip(names, map(torch.from_numpy, session.run(names, feed)), strict=True))
        except Exception as error:  # onnxruntime's errors share no other base
            raise LayoutError(f"{problem}: {error} {remedy}") from error
        if not all(values.isfinite().all() for values in found.values()):
            raise LayoutError(
                f"The model of {policy.group!r} gives NaN or infinity. It must survive any input, "
                "including the zeros that Unity first runs it on."
            )
        if inputs is not zeros and not _agrees(found, inputs, policy):
            raise LayoutError(f"{problem}. {remedy}")


def _agrees(
    found: dict[str, torch.Tensor], inputs: list[torch.Tensor], policy: UnityPolicy
) -> bool:
    seated = [torch.stack([x] * policy.specs.n_agents, 1) for x in inputs]
    wanted = policy.parameters_for(seated)
    if "loc" in wanted:
        actions = squash(wanted["loc"][:, 0], wanted)
        if not torch.allclose(found["deterministic_continuous_actions"], actions, 1e-3, 1e-4):
            return False
    if "logits" in wanted:
        branches = wanted["logits"][:, 0].split(list(policy.specs.branches), 1)
        choices = found["deterministic_discrete_actions"].split(1, 1)
        # Rounding may break a near tie the other way.
        return all(
            torch.allclose(logits.gather(1, choice), logits.amax(1, keepdim=True), 1e-3, 1e-4)
            for logits, choice in zip(branches, choices, strict=True)
        )
    return True
