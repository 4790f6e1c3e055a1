"""From a YAML file and flags to `RunSettings`, or to an error that says what to change."""

import logging
import os
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import yaml
from pydantic import ValidationError

from torchrl_groupstack.learn.config.edits import edited
from torchrl_groupstack.learn.config.settings import (
    BehaviorSettings,
    CheckpointSettings,
    ConfigError,
    RunSettings,
    Section,
)

CONFIGURATION = "configuration.yaml"  # in a run's folder
CONTINUED = "groupstack-learn"  # our folder inside a run of mlagents-learn
MAX_BYTES = 256 * 1024
MAX_ALIASES = 1000
MAX_VALUES = 20_000  # with every alias written out
TRAINING_SECTIONS = ("default_settings", "behaviors", "environment_parameters")
PLAYING_SECTIONS = ("env_settings", "engine_settings", "torch_settings")
OLD_FORMAT_KEYS = {"trainer", "batch_size", "use_recurrent", "hidden_units", "max_steps"}

log = logging.getLogger(__name__)


class TextLoader(yaml.SafeLoader):
    """Leaves scalars as text, for the settings to convert.

    YAML's own guesses take `5e6` for text, `010` for 8 and a behaviour called `On` for true.
    """

    yaml_implicit_resolvers: ClassVar = {  # type: ignore[misc]
        first: [(tag, form) for tag, form in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def _parse(content: bytes, name: str) -> Any:
    """Refuse aliases that multiply without bound, and warn of a key that is given twice."""
    nodes = [yaml.compose(content, TextLoader)]
    aliases = sum(isinstance(token, yaml.AliasToken) for token in yaml.scan(content))
    for node in nodes:  # The list grows, until it holds the file with every alias written out.
        if isinstance(node, yaml.SequenceNode):
            nodes += node.value
        elif isinstance(node, yaml.MappingNode):
            nodes += chain.from_iterable(node.value)
        if aliases > MAX_ALIASES or len(nodes) > MAX_VALUES:
            raise ValueError(f"over {MAX_ALIASES:,} aliases, or {MAX_VALUES:,} values with theirs")
    for mapping in dict.fromkeys(node for node in nodes if isinstance(node, yaml.MappingNode)):
        seen = set()
        for key, _ in mapping.value:
            if str(key.value) in seen and key.value != "<<":
                text = "%s, line %d: %r is given again, and this one counts."
                log.warning(text, name, key.start_mark.line + 1, key.value)
            seen.add(str(key.value))
    return yaml.load(content, TextLoader)


def read_yaml(path: str | os.PathLike) -> dict[str, Any]:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
    if len(content) > MAX_BYTES:
        raise ConfigError(f"{path}: a configuration may have at most {MAX_BYTES // 1024} KiB.")
    try:
        given = _parse(content, str(path))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        problem = ", ".join(filter(None, [error.context, error.problem]))
        hint = " Indent with spaces, not tabs." if "'\\t'" in problem else ""
        if "double-quoted" in problem:
            hint += " Put a path with backslashes between single quotes."
        if "\N{NO-BREAK SPACE}".encode() in content:
            hint += " The file has no-break spaces, as from a web page: retype them."
        raise ConfigError(f"{path}, line {line}: {problem}.{hint}") from error
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"{path}: at byte {error.position}, not UTF-8 text.") from error
    except Exception as error:  # Deep nesting, or a tag such as `!!bool x`, raises anything.
        raise ConfigError(f"{path}: cannot be read as YAML ({error}).") from error
    if not isinstance(given, dict):
        raise ConfigError(f"{path}: expected a 'behaviors:' section, but found none.")
    unknown = [given[key] for key in given.keys() - RunSettings.model_fields]
    inside = {key for section in unknown if isinstance(section, dict) for key in section}
    if inside & OLD_FORMAT_KEYS and "trainer_type" not in inside and "behaviors" not in given:
        raise ConfigError(
            f"{path}: this is the format of ML-Agents 0.16 and earlier, with no 'behaviors:' "
            "section. Unity's `python -m mlagents.trainers.upgrade_config OLD NEW` converts it."
        )
    return given


def read_value(text: str) -> Any:
    """Read what follows the `=` of `--set`. Only a list, a mapping and null are not plain text."""
    if text not in ("null", "") and text[0] not in "[{":
        return text
    try:
        return _parse(text.encode(), "--set")
    except Exception as error:  # as in `read_yaml`
        raise ConfigError(f"--set: {text!r} must look like [1, 2] or {{key: value}}.") from error


def stored_configuration(overrides: dict[str, Any], edits: Mapping[str, Any]) -> Path | None:
    """The settings that a run last had, if the flags and edits resume or play one."""
    own = {path: edits[path] for path in edits if str(path).startswith("checkpoint_settings")}
    given = merged(edited({}, own), overrides)
    try:
        run = CheckpointSettings.model_validate(given.get("checkpoint_settings"))
    except ValidationError:  # which `load_settings` reports
        return None
    if not (run.resume or (run.inference and run.initialize_from is None)):
        return None
    paths = (run.folder / CONTINUED / CONFIGURATION, run.folder / CONFIGURATION)
    return next(filter(Path.exists, paths), None)


def read_stored(path: Path, with_players: bool) -> dict[str, Any]:
    """Read a run's own settings, but for the flags that it was last started with."""
    sections = (*TRAINING_SECTIONS, *PLAYING_SECTIONS) if with_players else TRAINING_SECTIONS
    stored = {key: value for key, value in read_yaml(path).items() if key in sections}
    behaviors, defaults = stored.get("behaviors"), stored.get("default_settings")
    if isinstance(behaviors, dict):  # Let `--set default_settings...` reach those that took them.
        stored["behaviors"] = {k: {} if own == defaults else own for k, own in behaviors.items()}
    return stored


def load_settings(
    config: str | os.PathLike | Mapping[str, Any] | None = None,
    overrides: dict[str, Any] | None = None,
    edits: Mapping[str, Any] | None = None,
    name: str = "settings",
) -> RunSettings:
    """Read a configuration. With none, every behaviour has the defaults.

    Args:
        config: The YAML file, or what one would hold.
        overrides: The flags' values, which beat the file's. They are nested as in the file.
        edits: Changes to the file, by their dotted paths.
        name: What messages call a `config` that is no file.

    Examples:
        >>> settings = load_settings(None, {"default_settings": {"max_steps": "5e6"}})
        >>> behavior_settings(settings, "Walker").max_steps
        5000000
    """
    overrides, edits = overrides or {}, edits or {}
    if isinstance(config, Mapping):
        path, written = name, dict(config)
    elif config:
        path, written = os.fspath(config), read_yaml(config)
    else:
        path, written = "flags", {"default_settings": {}}
    given = merged(edited(written, edits), overrides)
    try:
        settings = RunSettings.model_validate(_inherit(given))
    except ValidationError as error:
        causes = [each for each in error.errors() if each["type"] != "default_factory_not_called"]
        problems = (_describe(given, cause) for cause in causes[:10])
        lines = (f"{_origin(at, path, overrides, edits)}: {at}: {text}" for at, text in problems)
        raise ConfigError("\n".join(lines)) from None

    for keys, key, advice in _drop_unknown_keys(settings, []):
        place = ".".join(map(str, [*_as_written(keys, given), key]))
        if _origin(place, path, overrides, edits) == "--set":
            raise ConfigError(f"--set: {place}: unknown key. {advice}")
        log.warning("%s: %s is unknown, and skipped. %s", path, place, advice)
    run_flags = overrides.get("checkpoint_settings", {})
    _choose_how_to_start(settings.checkpoint_settings, run_flags, path)
    for remark in _without_effect(settings):
        log.warning("%s: %s", path, remark)
    return settings


def _choose_how_to_start(run: CheckpointSettings, flags: Mapping[str, Any], path: str) -> None:
    """Unity's trainer writes the flags of its last start into configuration.yaml."""
    if run.force and "force" not in flags:
        log.warning("%s: force has no effect in a file. Only --force replaces a run.", path)
        run.force = False
    if run.start_or_resume and (run.force or run.inference):
        raise ConfigError(
            "--start-or-resume goes with neither --force nor a run that does not train."
        )
    if run.inference and "inference" not in flags:
        log.warning("%s has inference: true, so nothing will be trained.", path)
    if run.inference and "initialize_from" not in flags and any(run.folder.glob("*/*.pt")):
        run.initialize_from = None  # It says where the run began, and the run is what is played.
    if run.resume and run.initialize_from is not None and not run.start_or_resume:
        if "initialize_from" in flags and "resume" not in flags:
            log.warning("--initialize-from beats the file's resume.")
            run.resume = False
        else:
            log.warning("Resuming, so initialize_from has no effect.")
            run.initialize_from = None
    if run.resume and run.force:
        log.warning("Resuming, so --force has no effect.")


def merged(base: Any, over: Any) -> Any:
    """`over` laid on `base`, recursively. Neither is changed, since an alias may share them."""
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return over
    return base | {key: merged(base.get(key), value) for key, value in over.items()}


def every_behavior(settings: RunSettings) -> Iterator[tuple[str, BehaviorSettings]]:
    """Each behaviour's settings, and the defaults, with their path in the file."""
    if settings.default_settings:
        yield "default_settings", settings.default_settings
    for name, behavior in settings.behaviors.items():
        yield f"behaviors.{name}", behavior


def own_networks(settings: RunSettings) -> set[str]:
    """Each `network_settings.network`. Only these may be imported."""
    networks = []
    for _, behavior in every_behavior(settings):
        networks.append(behavior.network_settings)
        networks += [each.network_settings for each in behavior.reward_signals.given().values()]
    return {each.network for each in networks if each.network}


def behavior_settings(settings: RunSettings, name: str) -> BehaviorSettings:
    """The settings of a behaviour that the game has shown. It is entered under `behaviors`."""
    if name not in settings.behaviors:
        if settings.default_settings is None:
            raise ConfigError(
                f"The game has a behaviour {name!r}, but the configuration has only "
                f"{list(settings.behaviors)}. Add it under behaviors, or give default_settings."
            )
        settings.behaviors[name] = settings.default_settings.model_copy(deep=True)
    return settings.behaviors[name]


def as_yaml(settings: RunSettings) -> str:
    return yaml.safe_dump(settings.model_dump(mode="json"), sort_keys=False)


def _inherit(given: dict[str, Any]) -> dict[str, Any]:
    """Lay each behaviour over `default_settings` with its defaults filled in, as Unity does.

    One of another trainer inherits only the hyperparameters that are written.
    """
    written, behaviors = given.get("default_settings"), given.get("behaviors") or {}
    defaults = RunSettings.model_validate({"default_settings": written}).default_settings
    if defaults is None or not isinstance(behaviors, dict):
        return given | {"behaviors": behaviors}
    _drop_unknown_keys(defaults, [])  # so that each is reported once, and not for every behaviour
    inherited = {}
    for name, own in behaviors.items():
        base = defaults.model_dump()
        if isinstance(own, dict) and own.get("trainer_type") not in (None, defaults.trainer_type):
            base["hyperparameters"] = given["default_settings"].get("hyperparameters")
        inherited[name] = base if own is None else merged(base, own)
    return given | {"behaviors": inherited}


def _drop_unknown_keys(value: Any, keys: list[Any]) -> list[tuple[list[Any], str, str]]:
    """Give the path, the name and some advice for each key that was dropped."""
    dropped = []
    if isinstance(value, Section):
        unknown = value.model_extra or {}
        dropped += [(keys, key, value.advice(key)) for key in unknown]
        unknown.clear()
    if isinstance(value, Section | dict | list):
        for key, inner in enumerate(value) if isinstance(value, list) else dict(value).items():
            dropped += _drop_unknown_keys(inner, [*keys, key])
    return dropped


def _describe(given: dict[str, Any], problem: Any) -> tuple[str, str]:
    """The dotted path of a wrong value, and what is wrong with it."""
    keys, found, context = list(problem["loc"]), problem["input"], problem.get("ctx", {})
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
    if keys[:1] == ["environment_parameters"]:
        keys = _as_written(keys, given) + (keys[-1:] if problem["type"] == "missing" else [])
    if problem["type"] == "unknown_key":
        keys.append(context["key"])
    elif problem["type"] in ("model_type", "dict_type"):
        message = "should hold indented 'key: value' lines"
    elif problem["type"] == "missing":
        message = "is required"
    if not isinstance(found, dict | list):
        message += f", but is {'empty' if found is None else repr(found)[:60]}"
    if problem["type"] == "literal_error":
        choices = context["expected"].split("'")[1::2]
        for near in get_close_matches(str(found).lower(), choices, n=1):
            message += f". Did you mean {near!r}?"
    return ".".join(map(str, keys)), message


def _origin(place: str, path: str, overrides: dict[str, Any], edits: Mapping[str, Any]) -> str:
    section, _, key = place.partition(".")
    if key and key in overrides.get(section, ()):
        return "flags"
    for edit in edits:
        if f"{place}.".startswith(f"{edit}.") or (key and edit.startswith(f"{place}.")):
            return "--set"
    return path


def _as_written(keys: list[Any], section: Any) -> list[Any]:
    """Drop from a path the levels that a parameter's short form leaves out."""
    written = []
    for key in keys:
        if key in (range(len(section)) if isinstance(section, list) else section):
            written.append(key)
            section = section[key] if isinstance(section[key], dict | list) else {}
    return written


def _without_effect(settings: RunSettings) -> Iterator[str]:
    """Name each key that is accepted but changes nothing."""
    for place, behavior in every_behavior(settings):
        if behavior.framework:
            yield f"{place}.framework has no effect: training always uses PyTorch."
        for name, signal in behavior.reward_signals.given().items():
            network, where = signal.network_settings, f"{place}.reward_signals.{name}"
            if getattr(signal, "encoding_size", None) not in (None, network.hidden_units):
                yield f"{where}.encoding_size has no effect beside network_settings."
            if name == "extrinsic" and network != type(network)():
                yield f"{where}.network_settings has no effect: this signal has no network."
            elif network.memory:
                yield f"{where}.network_settings.memory has no effect: signals have no memory."
    for name, parameter in (settings.environment_parameters or {}).items():
        if parameter.curriculum[-1].completion_criteria:
            yield f"environment_parameters.{name}: the last completion_criteria have no effect."
    if settings.checkpoint_settings.train_model:
        yield "train_model has no effect: training is the default."
    if settings.checkpoint_settings.load_model and not settings.checkpoint_settings.resume:
        yield "checkpoint_settings.load_model has no effect: write resume."
