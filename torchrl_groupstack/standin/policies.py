"""Who plays each behaviour: chance, the scene's script, a function or an exported model."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from torchrl_groupstack._imports import needs_extra
from torchrl_groupstack.errors import DataError, OptionError
from torchrl_groupstack.standin.game import LocalGame
from torchrl_groupstack.standin.runtime import Runtime
from torchrl_groupstack.standin.scene import Actions, Scene, best_allowed
from torchrl_groupstack.unity.game import ActionTuple, BehaviorSpec, Message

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
        num_areas: int = 1,
        **options: Any,
    ) -> None:
        options.setdefault("package_version", None)
        runtime = Runtime(scene, **options)
        if not isinstance(runtime.source, Scene):
            raise OptionError("A recording ignores actions, so it cannot be played. Pass a scene.")
        runtime.start(seed, num_areas)
        self.scene, self.ledger = runtime.source, runtime.ledger
        self.game = LocalGame(runtime, _NoChannels())
        chance = random_policy(lambda: self.game.specs, seed)
        known = {"random": chance, "scripted": self.scene.scripted}
        self._policies: dict[str | None, Policy] = {}
        for name, choice in choices.items() if isinstance(choices, Mapping) else [(None, choices)]:
            if callable(choice):
                self._policies[name] = choice
            elif str(choice).endswith(".onnx"):
                self._policies[name] = ModelRunner(self, choice, seed, deterministic)
            elif isinstance(choice, str) and choice in known:
                self._policies[name] = known[choice]
            else:
                raise OptionError(
                    f"There is no policy {choice!r}. Choose from {list(known)}, "
                    "or pass a function or an .onnx file."
                )
        self.game.send_reset()
        self.message: Message = self.game.receive()

    def choose(self) -> dict[str, ActionTuple]:
        """Give the actions of every agent that asks."""
        chosen = {}
        for name, (decisions, _) in self.message.items():
            if isinstance(policy := self._policy(name), ModelRunner):
                policy.forget(name)
            if len(decisions):
                masks = decisions.action_mask
                forbidden = np.hstack(masks) if masks else None
                floats, choices = policy(name, decisions.obs, forbidden)
                chosen[name] = ActionTuple(np.asarray(floats, "f4"), np.asarray(choices, "i4"))
        return chosen

    def step(self, actions: Mapping[str, ActionTuple]) -> None:
        self.game.send(actions)
        self.message = self.game.receive()

    def check_names(self) -> None:
        """Refuse a policy for no behaviour. Agents can switch to new ones, so call this last."""
        names = [behavior.name for behavior in self.scene.academy.behaviors]
        known = {None, *names, *(name.partition("?team=")[0] for name in names)}
        if unknown := [name for name in self._policies if name not in known]:
            raise OptionError(f"A policy was given for {unknown[0]!r}, which is not in {names}.")

    def _policy(self, name: str) -> Policy:
        for key in (name, name.partition("?team=")[0], None):
            if key in self._policies:
                return self._policies[key]
        raise OptionError(f"No policy plays {name!r}. Add it to {list(self._policies)}.")


class _NoChannels:
    def drain(self) -> bytes:
        return b""

    def deliver(self, data: bytes) -> None:
        """Nobody reads a yardstick's statistics."""


class ModelRunner:
    """Runs an ONNX policy by Unity's names. Memory follows an agent's id, and ends with it."""

    def __init__(
        self, lineup: Lineup, path: str | os.PathLike, seed: int, deterministic: bool
    ) -> None:
        with needs_extra("onnx"):
            import onnxruntime

        self._lineup, self._path = lineup, os.fspath(path)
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

    def forget(self, name: str) -> None:
        for agent_id in self._lineup.message[name][1].agent_id.tolist():
            self._memories.pop((name, agent_id), None)

    def __call__(
        self, name: str, observations: list[np.ndarray], forbidden: np.ndarray | None
    ) -> Actions:
        spec = self._lineup.game.specs[name]
        agents = [(name, agent_id) for agent_id in self._lineup.message[name][0].agent_id.tolist()]
        feed = {f"obs_{index}": values for index, values in enumerate(observations)}
        for key, sensor in zip(list(feed), spec.observation_specs, strict=True):
            if sensor.dimension_property == (2, 2, 1):
                feed[key] = feed[key].transpose(0, 3, 1, 2)  # a model's images are CHW
        if forbidden is not None:
            feed["action_masks"] = (~forbidden).astype(np.float32)
        sizes = {
            "continuous": spec.action_spec.continuous_size,
            "discrete": len(spec.action_spec.discrete_branches),
        }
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
