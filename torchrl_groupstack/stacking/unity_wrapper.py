"""Mend what TorchRL's Unity wrapper would get wrong beneath a transform."""

from tensordict import TensorDictBase
from torchrl.envs import TransformedEnv, UnityMLAgentsWrapper

from torchrl_groupstack._torchrl import refresh_unity_masks, unity_beneath
from torchrl_groupstack.stacking.neighbours import innermost, notes_on


class UnityWrapperCare:
    """Gives TorchRL's Unity wrapper what it expects of its caller.

    For an agent that is not in Unity's message, the wrapper copies the observation from its input.
    That must be the wrapper's own last one, or later transforms would be applied to it twice.
    """

    def __init__(self, wrapper: UnityMLAgentsWrapper, parent: TransformedEnv) -> None:
        self._wrapper = wrapper
        self._keys = set(parent.observation_keys) - set(parent.state_keys)
        self._notes = notes_on(wrapper)

    @classmethod
    def if_needed(cls, parent: TransformedEnv) -> "UnityWrapperCare | None":
        env = innermost(parent)
        return cls(env, parent) if isinstance(env, UnityMLAgentsWrapper) else None

    def before_reset(self, data: TensorDictBase | None) -> TensorDictBase:
        """An agent that has yet to decide shows zeros."""
        zeros = self._wrapper.observation_spec.zero()
        return zeros if data is None else zeros.update(data)

    def after_reset(self, output: TensorDictBase) -> None:
        """Start no agent on its last episode's final observation, as the wrapper would."""
        refresh_unity_masks(self._wrapper)
        unity = unity_beneath(self._wrapper)
        for behavior, spec in unity.behavior_specs.items():
            decisions, endings = unity.get_steps(behavior)
            for agent in endings:
                name = f"agent_{agent}"
                home = (self._wrapper.agent_name_to_group_name_map[name], name)
                final = endings[agent].obs
                decides = agent in decisions.agent_id
                first = decisions[agent].obs if decides else [0 * sensor for sensor in final]
                for position, sensor in enumerate(spec.observation_specs):
                    key = (*home, sensor.name or f"observation_{position}")
                    shown = output.get(key, None)
                    # What an earlier transform has changed is beyond repair.
                    if shown is not None and shown.equal(shown.new_tensor(final[position])):
                        output.set(key, shown.new_tensor(first[position]))

    def remember(self, output: TensorDictBase) -> None:
        self._notes["last output"] = output

    def before_step(self, data: TensorDictBase) -> None:
        if (last := self._notes.get("last output")) is not None:
            data.update(last.select(*self._keys, strict=False))
