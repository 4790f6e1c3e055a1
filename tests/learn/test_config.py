"""Reading the file and the flags. Nothing here needs torch."""

import json
from pathlib import Path

import pytest
import yaml

from torchrl_groupstack.learn.command import main
from torchrl_groupstack.learn.config.loading import (
    MAX_BYTES,
    ConfigError,
    as_yaml,
    behavior_settings,
    load_settings,
)

HERE = Path(__file__).parent
INHERITED = HERE / "inherited.yaml"


@pytest.fixture
def load(tmp_path):
    def load(content, **overrides):
        path = tmp_path / "game.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_settings(path, overrides)

    return load


def printed(capsys, *flags):
    assert main(["--print-config", *map(str, flags)]) == 0
    return yaml.safe_load(capsys.readouterr().out)


def test_defaults_anchors_and_samplers_resolve_as_in_unitys_parser():
    """The JSON is what RunOptions.from_dict of mlagents 1.1.0 makes of the same file."""
    expected = json.loads((HERE / "inherited.json").read_text())
    expected["env_settings"]["base_port"] = None  # We take free ports, not 5005.
    for behavior in (expected["default_settings"], *expected["behaviors"].values()):
        behavior |= {"recipe": "groupstack", "threaded": None}
    ours = as_yaml(load_settings(INHERITED))
    ours = ours.replace("statistic: null", "").replace("network: null", "")  # keys of our own
    assert yaml.safe_load(ours) == expected


def test_a_resolved_configuration_reads_back_unchanged(load):
    resolved = as_yaml(load_settings(INHERITED))
    assert as_yaml(load(resolved)) == resolved


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_as_windows_saves_it(encoding, newline, load):
    text = INHERITED.read_text().replace("\n", newline)
    assert load(text.encode(encoding)) == load_settings(INHERITED)


@pytest.mark.parametrize("written", ["5e6", "5.0e6", "5E+6", "5_000_000", "5000000.0", "'5e6'"])
def test_a_count_however_it_is_written(written, load):
    assert load(f"behaviors: {{A: {{max_steps: {written}}}}}").behaviors["A"].max_steps == 5000000


def test_a_parameter_that_is_a_switch_becomes_a_number(load):
    parameters = load("environment_parameters: {a: true, b: False}").environment_parameters
    values = [each.curriculum[0].value.sampler_parameters.value for each in parameters.values()]
    assert values == [1, 0]


def test_names_stay_text(load):
    settings = load("behaviors: {On: , 007: }\ncheckpoint_settings: {run_id: 1.10}")
    assert list(settings.behaviors) == ["On", "007"]
    assert settings.checkpoint_settings.run_id == "1.10"


@pytest.mark.parametrize(
    ("behavior", "message"),
    [
        ("max_step: 5", "behaviors.A.max_step: unknown key. Did you mean 'max_steps'?"),
        ("reward_signals: {extrinsic: {gama: 1}}", "extrinsic.gama: .*'gamma'"),
        (r'init_path: "runs\new\best.pt"', "init_path: .* use single quotes"),
        ("batch_size: 5", "A.batch_size: unknown key. It belongs under hyperparameters"),
        ("trainer_type: sac, hyperparameters: {beta: 1}", "beta: .* for trainer_type ppo"),
        ("trainer_type: poca, hyperparameters: {lamda: 1}", "hyperparameters.lamda: .*'lambd'"),
        ("trainer_type: PPO", "trainer_type: .* but is 'PPO'. Did you mean 'ppo'?"),
        ("hyperparameters: {}", "A: hyperparameters need a trainer_type"),
        ("max_steps: 1.5", "max_steps: should be a valid integer"),
        ("max_steps: 1e999", "max_steps: should be a finite number"),
        ("time_horizon: 0", "time_horizon: should be greater than or equal to 1"),
        ("time_horizon: ", "time_horizon: .* but is empty"),
        ("reward_signals: {extrinsic: {gamma: '0,99'}}", "extrinsic.gamma: .* but is '0,99'"),
        ("reward_signals: {extrinsic: {strength: nan}}", "strength: should be a finite number"),
        ("reward_signals: {gail: }", "gail.demo_path: is required"),
        ("reward_signals: {}", "name at least one signal"),
        ("network_settings: {memory: {memory_size: 7}}", "memory_size: .* multiple of 2"),
        ("network_settings: {memory: {sequence_length: 2000}}", "must not exceed .*batch_size"),
        ("self_play: true", "self_play: should hold indented"),
        ("even_checkpoints: true, keep_checkpoints: 0", "needs keep_checkpoints"),
    ],
)
def test_a_wrong_key_or_value_is_named_with_its_file_and_path(behavior, message, load):
    with pytest.raises(ConfigError, match=f"game.yaml: .*{message}"):
        load(f"behaviors: {{A: {{{behavior}}}}}")


BOMB = "a0: &a0 {k: v}\n" + "".join(
    f"a{n}: &a{n} {{<<: [{', '.join([f'*a{n - 1}'] * 9)}]}}\n" for n in range(1, 30)
)
LESSONS = "environment_parameters: {wall: {curriculum: [{name: a, value: 1}, {name: b, value: 2}]}}"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("default: {trainer: ppo, batch_size: 8}\n3DBall: {beta: 1}", "0.16 and earlier"),
        ("behaviours: {A: {}}", "Did you mean 'behaviors'?"),
        ("", "expected a 'behaviors:' section"),
        ("behaviors:\n\tA: {}", "line 2: .* spaces, not tabs"),
        ("behaviors:\xa0A\n  B: {}", "no-break spaces"),
        ("# größe\nbehaviors: {}".encode("cp1252"), "not UTF-8"),
        ("behaviors: !!python/name:os.getcwd", "could not determine a constructor"),
        ("#" * (MAX_BYTES + 1), "at most 256 KiB"),
        (BOMB, "20,000 values"),
        ("a: &a [*a]", "20,000 values"),
        ("a: &a 1\nb: [" + "*a, " * 1001 + "]", "1,000 aliases"),
        ("[" * 2000, "cannot be read as YAML"),
        ("debug: !!bool maybe", "cannot be read as YAML"),
        (LESSONS, "environment_parameters.wall: 'a' needs completion_criteria"),
        ("environment_parameters: {wall: tall}", "environment_parameters.wall: .* but is 'tall'"),
        (
            "environment_parameters: {m: {sampler_type: uniform, sampler_parameters: {min: 2}}}",
            "environment_parameters.m.sampler_parameters.min: unknown key",
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_cannot_be_used(content, message, load):
    with pytest.raises(ConfigError, match=message):
        load(content)


def test_a_key_without_effect_is_reported(load, caplog):
    settings = load("behaviors:\n  A:\n    max_steps: 1\n    max_steps: 2\n    framework: tf")
    assert settings.behaviors["A"].max_steps == 2
    for remark in ("line 4: 'max_steps' is given again", "framework"):
        assert remark in caplog.text


SKIPPED = """
default_settings:
  network_settings: {hiden_units: 5, memory: {size: 2}}
behaviors:
  A:
    self_play: {snapshots: 3}
    behavioral_cloning: {demo_path: a.demo, gamma: 1}
    reward_signals: {rnd: {network_settings: {use_recurrent: false}}}
environment_parameters:
  mass: {sampler_type: constant, sampler_parameters: {value: 2}, note: x}
  wall:
    curriculum:
      - {name: a, value: 1, completion_criteria: {behavior: A, min_length: 9}}
      - {name: b, value: 2}
torch_settings: {threads: 4}
"""


def test_the_keys_that_unity_skips_are_named_once_and_not_stored(load, caplog):
    stored = as_yaml(load(SKIPPED))
    assert sorted(message.split()[1] for message in caplog.messages) == [
        "behaviors.A.behavioral_cloning.gamma",
        "behaviors.A.reward_signals.rnd.network_settings.use_recurrent",
        "behaviors.A.self_play.snapshots",
        "default_settings.network_settings.hiden_units",
        "default_settings.network_settings.memory.size",
        "environment_parameters.mass.note",
        "environment_parameters.wall.curriculum.0.completion_criteria.min_length",
        "torch_settings.threads",
    ]
    assert "Did you mean 'hidden_units'?" in caplog.text
    caplog.clear()
    load(stored)
    assert not caplog.messages


def test_paths_may_start_at_home_and_have_backslashes(load, tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    load(r"""
behaviors:
  A: {init_path: old\A\a.pt, behavioral_cloning: {demo_path: ~\a.demo}}
env_settings: {env_path: ~/Game}
checkpoint_settings: {results_dir: ~/runs, initialize_from: ~/old}""")
    settings = load_settings("~/game.yaml")
    run, behavior = settings.checkpoint_settings, settings.behaviors["A"]
    assert Path(behavior.init_path) == Path("old/A/a.pt")
    paths = [run.folder, run.initialize_from, settings.env_settings.env_path]
    paths.append(behavior.behavioral_cloning.demo_path)
    at_home = [Path(path).relative_to(tmp_path).as_posix() for path in paths]
    assert at_home == ["runs/ppo", "old", "Game", "a.demo"]


def test_force_counts_only_as_a_flag(load, caplog):
    text = "checkpoint_settings: {force: true}"
    assert load(text, checkpoint_settings={"force": True}).checkpoint_settings.force
    assert not load(text).checkpoint_settings.force
    assert "Only --force" in caplog.text


def test_a_behaviour_that_the_file_omits(load):
    assert behavior_settings(load("default_settings: {max_steps: 7}"), "B").max_steps == 7
    with pytest.raises(ConfigError, match=r"behaviour 'B', .* only \['A'\]"):
        behavior_settings(load("behaviors: {A: }"), "B")


def test_another_trainer_inherits_only_the_hyperparameters_that_are_written(load):
    text = "default_settings: {trainer_type: ppo, hyperparameters: {batch_size: 9}}\n"
    inherited = load(text + "behaviors: {A: {trainer_type: sac}}").behaviors["A"].hyperparameters
    assert (inherited.batch_size, inherited.buffer_size) == (9, 50000)


def test_each_flag_beats_the_file(tmp_path, capsys):
    path = tmp_path / "game.yaml"
    path.write_text("behaviors: {A: }\nenv_settings: {seed: 1}\nengine_settings: {height: 9}")
    flags = (
        "--run-id r --results-dir d --force --inference --initialize-from i --deterministic "
        "--seed 2 --debug --torch-device cpu --env game --num-envs 3 --num-areas 4 --base-port 5 "
        "--timeout-wait 6 --max-lifetime-restarts -1 --restarts-rate-limit-n 7 "
        "--restarts-rate-limit-period-s 8 --no-graphics --no-graphics-monitor --time-scale 1.5 "
        "--width 10 --quality-level 0 --target-frame-rate 11 --capture-frame-rate 12 "
        "--train --torch --tensorflow --env-args --level 3 --force"
    )
    found = printed(capsys, path, *flags.split())
    env = ["game", ["--level", "3", "--force"], 5, 3, 4, 6, 2, -1, 7, 8]
    assert list(found["env_settings"].values()) == env
    assert list(found["engine_settings"].values()) == [10, 9, 0, 1.5, 11, 12, True, True]
    run = ["r", "i", False, False, True, False, True, "d"]
    assert list(found["checkpoint_settings"].values()) == run
    assert found["behaviors"]["A"]["network_settings"]["deterministic"]
    assert (found["debug"], found["torch_settings"]) == (True, {"device": "cpu"})


def test_resume_beats_initialize_from_unless_only_that_is_a_flag(tmp_path, capsys):
    both = printed(capsys, "--load", "--initialize-from=old")["checkpoint_settings"]
    assert (both["resume"], both["initialize_from"]) == (True, None)
    (tmp_path / "f.yaml").write_text("checkpoint_settings: {resume: true}")
    flag = printed(capsys, tmp_path / "f.yaml", "--initialize-from=old")["checkpoint_settings"]
    assert (flag["resume"], flag["initialize_from"]) == (False, "old")


def test_a_stored_start_that_beats_the_flags_is_named(tmp_path, caplog):
    (tmp_path / "f.yaml").write_text("checkpoint_settings: {resume: true, inference: true}")
    load_settings(tmp_path / "f.yaml", {"checkpoint_settings": {"force": True}})
    assert "nothing will be trained" in caplog.text
    assert "--force has no effect" in caplog.text


@pytest.mark.parametrize(
    "flags",
    [
        "--resume",
        "--start-or-resume",
        "--resume --scene=ball",
        "--inference --scene=ball",
        "--evaluate=1",
    ],
)
def test_a_run_that_goes_on_with_no_file_keeps_its_settings(flags, tmp_path, capsys):
    (tmp_path / "ppo/A").mkdir(parents=True)
    (tmp_path / "ppo/A/checkpoint.pt").touch()
    (tmp_path / "ppo/configuration.yaml").write_text(as_yaml(load_settings(INHERITED)))
    found = printed(capsys, f"--results-dir={tmp_path}", *flags.split())
    first = printed(capsys, INHERITED)
    for section in ("behaviors", "environment_parameters"):
        assert found[section] == first[section]


def test_set_knows_the_behaviours_of_a_run_that_took_the_defaults(tmp_path, capsys):
    settings = load_settings({"default_settings": {}, "behaviors": {"Walker1": {"max_steps": 5}}})
    for name in ("Walker2", "Crawler"):
        behavior_settings(settings, name)
    (tmp_path / "ppo").mkdir()
    (tmp_path / "ppo/configuration.yaml").write_text(as_yaml(settings))
    flags = [f"--results-dir={tmp_path}", "--resume"]
    assert main([*flags, "--print-config", "--set=behaviors.Crawlr.max_steps=7"]) == 1
    edits = ["--set=behaviors.Walker2.max_steps=7", "--set=default_settings.max_steps=9"]
    found = printed(capsys, *flags, *edits)["behaviors"]
    assert [each["max_steps"] for each in found.values()] == [5, 7, 9]


def test_a_wrong_flag_is_not_blamed_on_the_file(capsys):
    assert main([str(INHERITED), "--num-envs=0"]) == 1
    assert "error: flags: env_settings.num_envs: should be greater" in capsys.readouterr().err
