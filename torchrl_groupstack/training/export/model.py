"""Write the model, after checking that its engine can import it and that it matches the policy."""

import io
import os
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from tensordict.nn import TensorDictModuleBase
from torchrl.envs import EnvBase

from torchrl_groupstack._imports import needs_extra
from torchrl_groupstack.errors import ExportError, OptionError
from torchrl_groupstack.training.export import engines
from torchrl_groupstack.training.export.actors import ActorView
from torchrl_groupstack.training.export.contract import PolicyView, UnityModel, View, noise
from torchrl_groupstack.training.files import write_atomically
from torchrl_groupstack.training.networks.policy import Policy
from torchrl_groupstack.training.specs import AgentSpec

_OPSETS = range(9, 16)  # Unity's inference engine documents 7 to 15, and its trainer writes 9.
_MISMATCH = "The exported model does not match its actor"
_KEEP_IT_PLAIN = "The network must not branch on its input, nor depend on the batch."
_SURVIVE = "It must survive any input, including the zeros that Unity first runs it on."


def export_onnx(
    actor: TensorDictModuleBase,
    env: EnvBase | AgentSpec,
    group: str | None,
    path: str | os.PathLike[str],
    *,
    opset: int = 9,
    engine: str | None = None,
    package_version: str | None = None,
    metadata: Mapping[str, object] | None = None,
) -> None:
    """Write an actor as an ONNX model for the Model field of Unity's Behavior Parameters.

    Normalisation goes into the graph, whether it is the actor's own or an `ObservationNorm` or
    `VecNormV2` on `env`, outside the workers of any `SerialEnv` or `ParallelEnv`. The model is run
    against the actor before it is written, and a failure leaves any old file as it was.

    Args:
        actor: one from `make_actor`, or TorchRL's modules over the group's sensors: a
            `ProbabilisticActor`, a Q-value actor, or any that write a continuous action.
            Exploration modules and other groups' actors in it are left out. It is not changed.
        env: the env that the actor was trained on. It is not stepped, and may be closed. For an
            actor from `make_actor`, that env's `AgentSpec` serves too.
        group: the group that the actor acts for, or None if its keys are flat.
        path: the file to write. Missing folders are made.
        opset: the ONNX opset, from 9 to 15. Raise it if your network needs newer operators.
        engine: `"barracuda"`, `"sentis"` or `"inference-engine"`. By default it is the engine of
            `package_version`. If that is unknown too, a model that Barracuda cannot run is written
            with a warning.
        package_version: the ML-Agents package's version, in place of the one that the env saw.
        metadata: notes to keep in the file, such as its run and step. Each goes into the model's
            `metadata_props` as text.

    Raises:
        ExportError: if the engine lacks one of the model's operators, the actor does not fit the
            env, or Unity cannot run the policy. That is so if it reads team-mates or entries that
            are not sensors, differs between seats, branches on its input, gives NaN on zeros, or
            relies on `safe=True`, on `pad=True` or on other transforms of its sensors or actions.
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
    if isinstance(actor, Policy):
        raise OptionError("A Policy carries its own specs: use export_policy(policy, path).")
    if not isinstance(actor, TensorDictModuleBase):
        raise OptionError(
            f"Cannot export a {type(actor).__name__}. Pass the TorchRL module that you collect "
            "with, such as a ProbabilisticActor, a QValueActor or an actor from make_actor."
        )
    if isinstance(env, AgentSpec):
        _check_untransformed(env, "Pass that env in its place.")
    elif not isinstance(env, EnvBase):
        raise OptionError(
            f"Expected an env or an AgentSpec, not a {type(env).__name__}. AgentSpec.from_specs "
            "reads a collector's specs, and AgentSpec.from_dict a stored one."
        )
    if opset not in _OPSETS:
        raise OptionError(f"opset must be from 9 to 15 for Unity to load the model, not {opset}.")
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        try:
            view = ActorView(actor, env, group)
        except ExportError as error:
            who = "the actor" if group is None else f"the actor of {group!r}"
            raise ExportError(f"Cannot export {who}: {error}") from error.__cause__
        engine = engines.choose_engine(engine, package_version or view.spec.package_version)
        write_atomically(path, _convert(view, engine, opset, metadata))


def export_policy(
    policy: Policy,
    path: str | os.PathLike[str],
    *,
    engine: str | None = None,
    package_version: str | None = None,
    metadata: Mapping[str, object] | None = None,
) -> None:
    """Write a `Policy` as an ONNX model for Unity. It needs no env and no player.

    Args:
        policy: what to export. It is not changed.
        path: the file to write. Missing folders are made, and a failure leaves any old file.
        engine: as in `export_onnx`. It matters only with variable-length sensors.
        package_version: the ML-Agents package's version, in place of that in `policy.spec`.
        metadata: as in `export_onnx`.

    Raises:
        ExportError: if the policy gives NaN.
        MissingExtraError: without the `onnx` extra.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     export_policy(Policy(AgentSpec([(8,)], continuous=2)), f"{folder}/3DBall.onnx")
    """
    if not isinstance(policy, Policy):
        raise OptionError(
            f"Expected a Policy, not a {type(policy).__name__}. TorchRL's actors and those from "
            "make_actor go to export_onnx."
        )
    _check_untransformed(policy.spec, "Train the Policy without them.")
    engine = engines.choose_engine(engine, package_version or policy.spec.package_version)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        write_atomically(path, _convert(PolicyView(policy), engine, _OPSETS[0], metadata))


def _check_untransformed(spec: AgentSpec, remedy: str) -> None:
    if spec.transformed:
        raise ExportError(
            "This AgentSpec came from an env whose transforms change the sensors or actions, and "
            f"it does not hold them. {remedy}"
        )


def _convert(
    view: View, engine: str | None, opset: int, metadata: Mapping[str, object] | None
) -> bytes:
    with needs_extra("onnx"):
        import onnx

        from torchrl_groupstack.training.export import graph

    policy = UnityModel(view, transposed=engine == engines.BARRACUDA)
    zeros = {name: torch.zeros(1, *shape) for name, shape in policy.inputs.items()}
    # Tracing freezes branches and sizes in silence, so these have other values and batch sizes.
    trials = [zeros, noise(policy.inputs, (1,), seed=1), noise(policy.inputs, (7,), seed=2)]
    if any(x.isnan().any() for inputs in trials for x in policy.describe(inputs).values()):
        raise ExportError(
            f"The actor gives NaN. {_SURVIVE} If training diverged, export an earlier checkpoint."
        )
    model = onnx.load_from_string(_trace(policy, opset, engine))
    try:
        graph.make_portable(model, policy)
        arrays = graph.run(model, trials)
    except Exception as error:  # onnxruntime's errors share no other base
        raise ExportError(f"{_MISMATCH}: {_cause(error)} {_KEEP_IT_PLAIN}") from error
    _check_engine(model, view.spec, engine)
    results = [{name: torch.tensor(x) for name, x in found.items()} for found in arrays]
    if not all(x.isfinite().all() for found in results for x in found.values()):
        raise ExportError(f"The model gives NaN or infinity. {_SURVIVE}")
    if not all(map(policy.agrees, results[1:])):
        raise ExportError(f"{_MISMATCH}. {_KEEP_IT_PLAIN}")
    notes = {str(key): str(note) for key, note in (metadata or {}).items()}
    onnx.helper.set_model_props(model, notes)
    return model.SerializeToString()


def _cause(error: Exception) -> str:
    """Torch's errors go on to print the graph."""
    return str(error).partition("\n")[0].partition(" [Caused by")[0][:300].strip(" .") + "."


def _trace(policy: UnityModel, opset: int, engine: str | None) -> bytes:
    file = io.BytesIO()
    try:
        with warnings.catch_warnings():
            # The tracer warns of every check on a value. Running the model shows if one mattered.
            warnings.simplefilter("ignore")
            torch.onnx.export(
                policy,
                tuple(noise(policy.inputs, (2,)).values()),
                file,  # type: ignore[arg-type]
                input_names=list(policy.inputs),
                output_names=list(policy.outputs),
                dynamic_axes={name: {0: "batch"} for name in [*policy.inputs, *policy.outputs]},
                opset_version=opset,
                dynamo=False,  # the newer exporter starts at opset 18
            )
    except RuntimeError as error:
        newest = engines.NEWEST_BARRACUDA_OPSET if engine == engines.BARRACUDA else _OPSETS[-1]
        newer = f"Try opset={newest}, or replace"
        remedy = f"{newer if opset < newest else 'Replace'} that part of the network."
        raise ExportError(f"Cannot export with opset={opset}: {_cause(error)} {remedy}") from None
    return file.getvalue()


def _check_engine(model: Any, spec: AgentSpec, engine: str | None) -> None:
    """Refuse what the engine cannot run. If it is unknown, warn of what only Barracuda cannot."""
    if reason := engines.objection(model, engine or engines.SENTIS):
        raise ExportError(f"Cannot export: {reason}")
    if engine is not None:
        return
    reason = engines.objection(model, engines.BARRACUDA)
    if any(len(shape) == 2 and all(shape) for shape in spec.sensor_shapes):
        reason = reason or (
            "it would scramble the variable-length sensors. Pass the engine or the "
            "package_version that your project has."
        )
    if reason:
        warnings.warn(f"This model is not for ML-Agents 2 and Barracuda: {reason}", stacklevel=4)
