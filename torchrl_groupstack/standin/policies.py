"""Who plays each behaviour: chance, the scene's script, a function or an exported model."""

import os
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np

from torchrl_groupstack._imports import needs_extra
from torchrl_groupstack.errors import DataError, OptionError
from torchrl_groupstack.standin.masks import best_allowed
from torchrl_groupstack.standin.messages import Behavior, Command, Message
from torchrl_groupstack.standin.runtime import Runtime
from torchrl_groupstack.standin.scene import Actions, Scene
from torchrl_groupstack.unity.game import ActionTuple, BehaviorSpec, DecisionSteps, TerminalSteps

Policy = Callable[[str, list[np.ndarray], np.ndarray | None], Actions]
PolicyChoice = str | os.PathLike | Policy
PolicyChoices = PolicyChoice | Mapping[str, PolicyChoice]


def random_policy(specs: Callable[[], Mapping[str, BehaviorSpec]], seed: int) -> Policy:
    rng = np.random.default_rng([seed % 2**32, 3])

    def choose(name: str, observations: list[np.ndarray], forbidden: np.ndarray | None) -> Actions:
        spec, count = specs()[name].action_spec, len(observations[0])
        scores = rng.random((count, sum(spec.discrete_branches)))
        continuous = rng.uniform(-1, 1, (count, spec.continuous_size))
        return continuous, best_allowed(scores, spec.discrete_branches, forbidden)

    return choose


class Lineup:
    """Plays a scene, with a policy for each behaviour. `message` is the one to answer."""

    def __init__(
        self,
        scene: str | Scene,
        choices: PolicyChoices,
        seed: int,
        deterministic: bool,
        **options: Any,
    ) -> None:
        num_areas = options.pop("num_areas", 1)
        options.setdefault("package_version", None)
        self.runtime = Runtime(scene, **options)
        if not isinstance(self.runtime.source, Scene):
            raise OptionError("A recording ignores actions, so it cannot be played. Pass a scene.")
        self.runtime.start(seed, num_areas)
        self.behaviors = self.runtime.source.academy.behaviors
        chance = random_policy(lambda: {each.name: each.spec for each in self.behaviors}, seed)
        known = {"random": chance, "scripted": self.runtime.source.scripted}
        self._policies: dict[str | None, Policy | ModelRunner] = {}
        for name, choice in choices.items() if isinstance(choices, Mapping) else [(None, choices)]:
            if callable(choice):
                self._policies[name] = choice
            elif str(choice).endswith(".onnx"):
                self._policies[name] = ModelRunner(choice, seed, deterministic)
            elif isinstance(choice, str) and choice in known:
                self._policies[name] = known[choice]
            else:
                raise OptionError(
                    f"There is no policy {choice!r}. Choose from {list(known)}, "
                    "or pass a function or an .onnx file."
                )
        self.step(None)

    def choose(self) -> dict[str, ActionTuple]:
        """Give the actions of every agent that asks."""
        chosen = {}
        for behavior, (decisions, endings) in self.message.steps.items():
            policy = self._policy(behavior)
            if isinstance(policy, ModelRunner):
                policy.forget(behavior, endings)
            if not len(decisions):
                continue
            forbidden = np.hstack(decisions.action_mask) if decisions.action_mask else None
            if isinstance(policy, ModelRunner):
                floats, choices = policy.run(behavior, decisions, forbidden)
            else:
                floats, choices = policy(behavior.name, decisions.obs, forbidden)
            chosen[behavior.name] = ActionTuple(np.asarray(floats, "f4"), np.asarray(choices, "i4"))
        return chosen

    def step(self, actions: Mapping[str, ActionTuple] | None) -> None:
        self.message = cast(Message, self.runtime.exchange(Command(actions)))

    def check_names(self) -> None:
        """Refuse a policy for no behaviour. Agents can switch to new ones, so call this last."""
        for name in self._policies:
            self.find(name)

    def find(self, name: str | None) -> Behavior:
        """Give the first behaviour of this name, with or without its team. None fits any."""
        for behavior in self.behaviors:
            if name is None or name in behavior.names:
                return behavior
        raise OptionError(f"There is no behaviour {name!r} in {[b.name for b in self.behaviors]}.")

    def _policy(self, behavior: Behavior) -> "Policy | ModelRunner":
        for key in (*behavior.names, None):
            if key in self._policies:
                return self._policies[key]
        raise OptionError(f"No policy plays {behavior.name!r}. Add it to {list(self._policies)}.")


class ModelRunner:
    """Runs an ONNX policy by Unity's names. Memory follows an agent's id, and ends with it."""

    def __init__(self, path: str | os.PathLike, seed: int, deterministic: bool) -> None:
        with needs_extra("onnx"):
            import onnxruntime

        self._path = os.fspath(path)
        self._prefix = "deterministic_" if deterministic else ""
        onnxruntime.set_seed(seed % 2**31)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # the batches are small
        try:
            self._session = onnxruntime.InferenceSession(self._path, options)
        except Exception as error:  # onnxruntime's errors share no other base
            raise DataError(f"Cannot load {self._path}: {error}") from error
        self._inputs = {each.name: each.shape for each in self._session.get_inputs()}
        self._memories: dict[tuple[str, int], np.ndarray] = {}

    def forget(self, behavior: Behavior, endings: TerminalSteps) -> None:
        for agent_id in endings.agent_id.tolist():
            self._memories.pop((behavior.name, agent_id), None)

    def run(self, behavior: Behavior, rows: DecisionSteps, forbidden: np.ndarray | None) -> Actions:
        name, feed = behavior.name, {}
        agents = [(name, agent_id) for agent_id in rows.agent_id.tolist()]
        for index, (sensor, values) in enumerate(zip(behavior.sensors, rows.obs, strict=True)):
            is_hwc = len(sensor.shape) == 3 and not sensor.channels_first  # A model takes CHW.
            feed[f"obs_{index}"] = values.transpose(0, 3, 1, 2) if is_hwc else values
        if forbidden is not None:
            feed["action_masks"] = (~forbidden).astype(np.float32)
        sizes = {"continuous": behavior.continuous, "discrete": len(behavior.branches)}
        outputs = {kind: f"{self._prefix}{kind}_actions" for kind, size in sizes.items() if size}
        if "recurrent_in" in self._inputs:
            blank = np.zeros((1, self._inputs["recurrent_in"][-1]), np.float32)
            feed["recurrent_in"] = np.stack([self._memories.get(agent, blank) for agent in agents])
            outputs["memory"] = "recurrent_out"
        try:
            values = self._session.run([*outputs.values()], {k: feed[k] for k in self._inputs})
        except Exception as error:
            raise DataError(f"{self._path} does not fit the behaviour {name!r}: {error}") from error
        results = dict(zip(outputs, values, strict=True))
        self._memories.update(zip(agents, results.get("memory", ()), strict=False))
        nothing = np.zeros((len(agents), 0))
        return results.get("continuous", nothing), results.get("discrete", nothing)
