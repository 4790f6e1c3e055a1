"""Every key of an ML-Agents configuration file, with its type and its default there."""

import os
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)
from pydantic_core import PydanticCustomError

from torchrl_groupstack.errors import OptionError


class ConfigError(OptionError):
    """The configuration file or a flag is wrong."""


def _exponent(value: Any) -> Any:
    """Let a whole number be written as 5e6."""
    if isinstance(value, str) and "e" in value.lower():
        with suppress(ValueError):
            return float(value)
    return value


def local_path(text: str) -> str:
    """Expand `~`, and read a path that was written on Windows."""
    if any(character < " " for character in text):
        raise ValueError("has a backslash between double quotes; use single quotes, or /")
    return os.path.expanduser(text if os.path.exists(text) else text.replace("\\", os.sep))


def _text(value: Any) -> Any:
    """Python's callers may give a `Path`, or number their runs."""
    return str(value) if isinstance(value, Path) or type(value) is int else value


PathText = Annotated[str, BeforeValidator(_text), AfterValidator(local_path)]
Whole = Annotated[int, BeforeValidator(_exponent)]
Count = Annotated[Whole, Field(ge=0)]
Size = Annotated[Whole, Field(ge=1)]
Limit = Annotated[Whole, Field(ge=-1)]
Amount = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Schedule = Literal["constant", "linear"]
Encoder = Literal["simple", "nature_cnn", "resnet", "match3", "fully_connected"]


def _following(key: str) -> Any:
    """A default that is the value of an earlier key."""
    return Field(default_factory=lambda earlier: earlier[key])


class Section(BaseModel):
    """A mapping in the file. An unknown key is an error that suggests the right one."""

    model_config = ConfigDict(allow_inf_nan=False, validate_default=True)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        if isinstance(given, dict) and not issubclass(cls, LenientSection):
            for key in given:
                if key not in cls.model_fields:
                    context = {"key": key, "advice": cls.advice(str(key))}
                    raise PydanticCustomError("unknown_key", "unknown key. {advice}", context)
        return {} if given is None else given

    @classmethod
    def advice(cls, key: str) -> str:
        if issubclass(cls, POCASettings | SACSettings):
            for trainer, section in HYPERPARAMETERS.items():
                if key in section.model_fields:
                    return f"It is for trainer_type {trainer}."
        for place, section in PLACES:
            if key in section.model_fields:
                return f"It belongs {place}."
        if near := get_close_matches(key.lower(), cls.model_fields, n=1):
            return f"Did you mean {near[0]!r}?"
        return f"The keys here are {', '.join(cls.model_fields)}."


class LenientSection(Section):
    """A mapping in which Unity's trainer skips unknown keys. `load_settings` warns of them."""

    model_config = ConfigDict(extra="allow")


class MemorySettings(LenientSection):
    sequence_length: Size = 64
    memory_size: Annotated[Size, Field(multiple_of=2)] = 128


class NetworkSettings(LenientSection):
    normalize: bool = False
    hidden_units: Size = 128
    num_layers: Count = 2
    vis_encode_type: Encoder = "simple"
    memory: MemorySettings | None = None
    goal_conditioning_type: Literal["hyper", "none"] = "hyper"
    deterministic: bool = False
    network: str | None = None  # module:callable

    def arguments(self) -> dict[str, Any]:
        """The keyword arguments of a `Backbone` or a `Policy`."""
        memory_size = self.memory.memory_size if self.memory else 0
        given = self.model_dump(exclude={"memory", "deterministic"}, exclude_none=True)
        return given | {"memory_size": memory_size}


class POCASettings(Section):
    batch_size: Size = 1024
    buffer_size: Size = 10240
    learning_rate: Amount = 3e-4
    beta: Amount = 5e-3
    epsilon: Amount = 0.2
    lambd: Share = 0.95
    num_epoch: Size = 3
    learning_rate_schedule: Schedule = "linear"
    beta_schedule: Schedule = _following("learning_rate_schedule")
    epsilon_schedule: Schedule = _following("learning_rate_schedule")


class PPOSettings(POCASettings):
    shared_critic: bool = False


class SACSettings(Section):
    batch_size: Size = 128
    buffer_size: Size = 50000
    learning_rate: Amount = 3e-4
    learning_rate_schedule: Schedule = "constant"
    buffer_init_steps: Count = 0
    tau: Share = 0.005
    steps_per_update: Positive = 1
    save_replay_buffer: bool = False
    init_entcoef: Positive = 1.0
    reward_signal_steps_per_update: Positive = _following("steps_per_update")


HYPERPARAMETERS: dict[str, type[Section]] = {
    "ppo": PPOSettings,
    "poca": POCASettings,
    "sac": SACSettings,
}


class SignalSettings(Section):
    gamma: Share = 0.99
    strength: float = 1.0
    network_settings: NetworkSettings = NetworkSettings()


class CuriositySettings(SignalSettings):
    learning_rate: Amount = 3e-4
    encoding_size: Size | None = None

    @model_validator(mode="after")
    def _apply_encoding_size(self) -> "CuriositySettings":
        if self.encoding_size and "network_settings" not in self.model_fields_set:
            self.network_settings.hidden_units = self.encoding_size
        return self


class RNDSettings(CuriositySettings):
    learning_rate: Amount = 1e-4


class GAILSettings(CuriositySettings):
    use_actions: bool = False
    use_vail: bool = False
    demo_path: PathText


class RewardSignals(Section):
    extrinsic: SignalSettings | None = None
    curiosity: CuriositySettings | None = None
    rnd: RNDSettings | None = None
    gail: GAILSettings | None = None

    @model_validator(mode="before")
    @classmethod
    def _spell_out(cls, given: Any) -> Any:
        if given in (None, {}):
            raise ValueError("name at least one signal, such as extrinsic")
        # A name with nothing under it asks for that signal's defaults.
        return {k: v or {} for k, v in given.items()} if isinstance(given, dict) else given

    def given(self) -> dict[str, SignalSettings]:
        """The signals in use, by name."""
        return {name: signal for name, signal in self if signal is not None}

    @model_serializer
    def _dump(self) -> dict[str, Any]:
        return {name: signal.model_dump() for name, signal in self.given().items()}


class CloningSettings(LenientSection):
    demo_path: PathText
    steps: Count = 0
    strength: Amount = 1.0
    samples_per_update: Count = 0
    num_epoch: Size | None = None
    batch_size: Size | None = None


class SelfPlaySettings(LenientSection):
    save_steps: Size = 20000
    team_change: Size = Field(default_factory=lambda earlier: 5 * earlier["save_steps"])
    swap_steps: Size = 2000
    window: Size = 10
    play_against_latest_model_ratio: Share = 0.5
    initial_elo: float = 1200.0


class BehaviorSettings(Section):
    trainer_type: Literal["ppo", "poca", "sac"] = "ppo"
    recipe: Literal["groupstack", "unity"] = "groupstack"  # Unity's files have no such key.
    hyperparameters: Any = None  # one of HYPERPARAMETERS, by trainer_type
    network_settings: NetworkSettings = NetworkSettings()
    reward_signals: RewardSignals = RewardSignals.model_construct(extrinsic=SignalSettings())
    self_play: SelfPlaySettings | None = None
    behavioral_cloning: CloningSettings | None = None
    max_steps: Count = 500000
    time_horizon: Size = 64
    summary_freq: Size = 50000
    checkpoint_interval: Size = 500000
    keep_checkpoints: Whole = 5
    even_checkpoints: bool = False
    init_path: PathText | None = None
    threaded: bool | None = None  # None is true for the editor alone
    framework: Any = Field(default=None, exclude=True)  # of old files

    @field_validator("hyperparameters", mode="before")
    @classmethod
    def _of_the_trainer(cls, given: Any, info: ValidationInfo) -> Any:
        kind = info.data.get("trainer_type")  # absent where it was wrong, which is reported
        return HYPERPARAMETERS[kind].model_validate(given) if kind else given

    @model_validator(mode="after")
    def _check(self) -> "BehaviorSettings":
        written = self.model_fields_set
        if "hyperparameters" in written and "trainer_type" not in written:
            raise ValueError("hyperparameters need a trainer_type beside them: ppo, poca or sac")
        memory, batch_size = self.network_settings.memory, self.hyperparameters.batch_size
        if memory and memory.sequence_length > batch_size:
            raise ValueError(
                f"network_settings.memory.sequence_length ({memory.sequence_length}) "
                f"must not exceed hyperparameters.batch_size ({batch_size})"
            )
        if self.even_checkpoints:
            if self.keep_checkpoints < 1:
                raise ValueError("even_checkpoints needs keep_checkpoints of at least 1")
            self.checkpoint_interval = max(1, self.max_steps // self.keep_checkpoints)
        return self


class ConstantSettings(Section):
    seed: Whole = -1
    value: float = 0.0


class UniformSettings(Section):
    seed: Whole = -1
    min_value: float = 0.0
    max_value: float = 1.0

    @model_validator(mode="after")
    def _check(self) -> "UniformSettings":
        if self.min_value > self.max_value:
            raise ValueError("min_value must not exceed max_value")
        return self


class GaussianSettings(Section):
    seed: Whole = -1
    mean: float = 1.0
    st_dev: Amount = 1.0


class MultiRangeSettings(Section):
    seed: Whole = -1
    intervals: list[tuple[float, float]] = Field([(0.0, 1.0)], min_length=1)

    @model_validator(mode="after")
    def _check(self) -> "MultiRangeSettings":
        if any(low > high for low, high in self.intervals):
            raise ValueError("each of the intervals must be [low, high]")
        return self


SAMPLERS: dict[str, type[Section]] = {
    "constant": ConstantSettings,
    "uniform": UniformSettings,
    "gaussian": GaussianSettings,
    "multirangeuniform": MultiRangeSettings,
}


class SamplerSettings(LenientSection):
    sampler_type: Literal["constant", "uniform", "gaussian", "multirangeuniform"]
    sampler_parameters: Any  # one of SAMPLERS, by sampler_type

    @model_validator(mode="before")
    @classmethod
    def _spell_out(cls, given: Any) -> Any:
        if isinstance(given, dict):
            return given
        value = {"true": 1, "false": 0}.get(str(given).lower(), given)  # as Unity reads a switch
        return {"sampler_type": "constant", "sampler_parameters": {"value": value}}

    @field_validator("sampler_parameters", mode="before")
    @classmethod
    def _of_the_sampler(cls, given: Any, info: ValidationInfo) -> Any:
        kind = info.data.get("sampler_type")
        return SAMPLERS[kind].model_validate(given) if kind else given


class CompletionCriteria(LenientSection):
    behavior: str
    measure: Literal["reward", "progress", "group_reward", "elo", "statistic"] = "reward"
    statistic: str | None = None  # its name in the game's StatsRecorder
    min_lesson_length: Count = 0
    signal_smoothing: bool = True
    threshold: float = 0.0
    require_reset: bool = False

    @model_validator(mode="after")
    def _check(self) -> "CompletionCriteria":
        if self.measure == "progress" and not 0 <= self.threshold <= 1:
            raise ValueError("a threshold of progress must lie between 0 and 1")
        if (self.measure == "statistic") != bool(self.statistic):
            raise ValueError("`measure: statistic` and `statistic: NAME` go together")
        return self


class Lesson(Section):
    name: str
    value: SamplerSettings
    completion_criteria: CompletionCriteria | None = None


class ParameterSettings(Section):
    curriculum: list[Lesson] = Field(min_length=1)

    @model_validator(mode="after")
    def _check(self) -> "ParameterSettings":
        for lesson in self.curriculum[:-1]:
            if lesson.completion_criteria is None:
                raise ValueError(f"{lesson.name!r} needs completion_criteria, as a lesson follows")
        return self


class EnvSettings(Section):
    env_path: PathText | None = None
    env_args: list[str] | None = None
    base_port: Annotated[Size, Field(le=65535)] | None = None  # free ones; Unity's is 5005
    num_envs: Size = 1
    num_areas: Size = 1
    timeout_wait: Size = 60
    seed: Annotated[Limit, Field(lt=2**31 - 2**16)] = -1  # players and samplers count on from it
    max_lifetime_restarts: Limit = 10
    restarts_rate_limit_n: Limit = 1
    restarts_rate_limit_period_s: Count = 60


class EngineSettings(Section):
    width: Size = 84
    height: Size = 84
    quality_level: Count = 5
    time_scale: Amount = 20
    target_frame_rate: Limit = -1
    capture_frame_rate: Count = 60
    no_graphics: bool = False
    no_graphics_monitor: bool = False


class CheckpointSettings(Section):
    run_id: Annotated[PathText, Field(min_length=1)] = "ppo"
    initialize_from: PathText | None = None
    load_model: bool = False
    resume: bool = False
    force: bool = False
    train_model: bool = False
    inference: bool = False
    results_dir: PathText = "results"
    start_or_resume: bool = Field(default=False, exclude=True)

    @model_validator(mode="after")
    def _resume_if_possible(self) -> "CheckpointSettings":
        if self.start_or_resume:
            self.resume = any(self.folder.glob("*/*.pt"))
        return self

    @property
    def folder(self) -> Path:
        return Path(self.results_dir, self.run_id)


class TorchSettings(LenientSection):
    device: str | None = None


class RunSettings(Section):
    """The whole file, after `load_settings` has merged each behaviour over `default_settings`."""

    default_settings: BehaviorSettings | None = None
    behaviors: dict[str, BehaviorSettings] = Field(default_factory=dict)
    env_settings: EnvSettings = EnvSettings()
    engine_settings: EngineSettings = EngineSettings()
    environment_parameters: dict[str, ParameterSettings] | None = None
    checkpoint_settings: CheckpointSettings = CheckpointSettings()
    torch_settings: TorchSettings = TorchSettings()
    debug: bool = False

    @field_validator("environment_parameters", mode="before")
    @classmethod
    def _as_curricula(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        curricula, sampler = {}, SamplerSettings.model_fields
        for name, value in given.items():
            if isinstance(value, dict) and ("curriculum" in value or not value.keys() & sampler):
                curricula[name] = value
            else:  # A number or a sampler is one lesson.
                curricula[name] = {"curriculum": [{"name": name, "value": value}]}
        return curricula


# Where a key goes, for the message about one that is indented wrongly.
PLACES: list[tuple[str, type[Section]]] = [
    ("at the top level", RunSettings),
    ("directly under a behaviour's name", BehaviorSettings),
    ("under network_settings", NetworkSettings),
    ("under network_settings.memory", MemorySettings),
    ("under hyperparameters", PPOSettings),
    ("under hyperparameters", SACSettings),
    ("under one of the reward_signals", SignalSettings),
    ("under reward_signals", RewardSignals),
    ("under self_play", SelfPlaySettings),
    ("under env_settings", EnvSettings),
    ("under engine_settings", EngineSettings),
    ("under checkpoint_settings", CheckpointSettings),
]
