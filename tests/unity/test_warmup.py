"""The warm-up, and that each layout error's and warning's advice works."""

import logging
import re
import sys

import pytest
from torchrl.collectors import Collector
from torchrl.envs import InitTracker, RewardSum, StepCounter, check_env_specs

from tests.unity import oracle
from tests.unity.canned import Canned, Row, ends, rows, start, step
from tests.unity.plain import plain_env
from torchrl_groupstack import make_unity_env
from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.standin import LocalEnvironment, Probe, Team
from torchrl_groupstack.unity.seated import discovery, warmup


def play(scene, steps=100, **options):
    return plain_env(LocalEnvironment(scene), **options).rollout(steps, break_when_any_done=False)


def advice(scene, steps=100, **options):
    with pytest.raises(LayoutError) as error:
        play(scene, steps, **options)
    return str(error.value)


def growing(size, period, **options):
    return Probe([Team(size=size, periods=(1,), spawn_period=period)], areas=1, **options)


@pytest.mark.parametrize(
    ("scene", "steps", "areas"),
    [
        pytest.param(Probe(max_step=20), 100, 4, id="settled at once"),
        pytest.param(Probe(), 400, 4, id="no episode ends"),
        pytest.param(growing(4, 40, max_step=20), 400, 4, id="grows until step 120"),
    ],
)
def test_auto_plays_until_the_population_has_settled(scene, steps, areas, caplog):
    with caplog.at_level(logging.INFO, "torchrl_groupstack"):
        make_unity_env(LocalEnvironment(scene))
    found = f"found {areas} agents: areas={areas}, with seats for 1 in 'agents'"
    assert caplog.messages == [f"A warm-up of {steps} steps {found}."]


def test_with_no_logging_set_up_the_line_is_shown_and_names_empty_seats(monkeypatch, capsys):
    monkeypatch.setattr(warmup.log, "propagate", False)
    monkeypatch.setattr(warmup.log, "handlers", [])
    make_unity_env(LocalEnvironment("walljump"))
    assert re.fullmatch(r"A warm-up .* areas=24.*seat_state is not 0\.\n", capsys.readouterr().err)


def test_auto_has_a_limit_and_says_when_it_was_reached(caplog, monkeypatch):
    monkeypatch.setattr(warmup, "CHECKS", warmup.CHECKS[:4])
    assert make_unity_env(LocalEnvironment(growing(50, 10))).batch_size == (11,)
    assert re.fullmatch(r"A warm-up of 100 steps, its limit.*DecisionCollector.*", *caplog.messages)


def test_auto_plays_every_legal_choice_and_no_other():
    unity = LocalEnvironment("teams")
    make_unity_env(unity)
    assert unity.ledger.illegal_actions == 0
    assert len({decision.discrete for decision in unity.ledger.decisions}) == 27


def test_a_later_launch_waits_for_a_behaviour_that_the_first_one_found():
    starts = iter([20, 150])

    def scene():
        late = Team("Late?team=0", periods=(1,), starts_at=next(starts))
        return Probe([Team(periods=(1,)), late], areas=2, max_step=20)

    with make_unity_env(scene) as env:
        env.set_seed(1)
        assert env.reset()["Late", "mask"].all()


def test_a_later_launch_discards_the_statistics_of_its_warm_up_alone():
    teams = [Team(periods=(1,)), Team("Late?team=0", periods=(1,), starts_at=20)]
    events = [(5, "end", 0), (10, "end", 0), (120, "end", 0)]
    with make_unity_env(Probe(teams, areas=2, max_step=20, events=events)) as env:
        env.set_environment_parameters({"wind": 1.0})
        env.rollout(30, break_when_any_done=False)
        env.set_seed(1)
        env.reset()
        env.set_environment_parameters({"wind": 3.0})
        env.reset()
        assert env.pop_stats() == {"Probe/Endings": 1, "Parameter/wind": 3.0}
        assert env.pop_stats() == {}


def test_discovery_is_linear_in_respawns():
    """Counted in lines of Python, which a clock would only estimate."""

    def lines(agents):
        messages = [rows(*range(agents))] + [
            [*(ends(i) for i in range(k * agents, (k + 1) * agents)), *rows(*new)]
            for k in range(3)
            for new in [range((k + 1) * agents, (k + 2) * agents)]
        ]
        count = 0

        def trace(frame, event, _):
            nonlocal count
            count += 1
            return trace if frame.f_code.co_filename == discovery.__file__ else None

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            assert plain_env(Canned(messages), warmup_steps=3).batch_size == (agents,)
        finally:
            sys.settrace(before)
        return count

    assert lines(1000) < 11 * lines(100)


def test_a_new_id_leaves_alone_the_seat_of_an_agent_that_is_in_another_behaviour():
    a, b = {"behavior": "a"}, {"behavior": "b"}
    env, _, now = start(
        [ends(0, **b), *rows(0, 1, 2, **a)],
        [ends(0, **a), Row(0, **b)],
        # Agent 1 switches in the message in which 7 replaces 2.
        [ends(1, **a), ends(2, **a), Row(7, **a), Row(1, **b)],
        [ends(7, **a), Row(7, **b)],
    )
    for _ in range(3):
        _, now = step(env, now)
    assert now["b", "agent_id"].flatten().tolist() == [0, 1, 7]
    assert now["b", "observation"].flatten().tolist() == [200, 301, 407]
    assert not now["a", "seat_state"].any()


@pytest.mark.parametrize("scene", ["grid", "late", "turns"])
def test_agents_that_come_early_are_met_with_auto_alone(scene):
    text = advice(Probe([Team(size=3, periods=(0,))]) if scene == "turns" else scene)
    assert "warmup_steps='auto'" in text
    assert "spare_seats" not in text
    play(scene, warmup_steps="auto")


@pytest.mark.parametrize("name", ["Probe?team=0", "Late?team=0"])
def test_agents_that_come_later_are_met_as_advised(name):
    teams = [Team(periods=(1,)), Team(name, periods=(1,), starts_at=150)]
    scene = Probe(teams, areas=2, max_step=20)
    text = advice(scene, warmup_steps="auto")
    assert "'auto'" not in text
    remedies = re.findall(r"(warmup_steps|spare_seats)=(\d+)", text)
    assert len(remedies) == (2 if name == "Probe?team=0" else 1)
    for option, number in remedies:
        play(scene, **{"warmup_steps": "auto", option: int(number)})


def test_spare_seats_are_not_advised_for_an_agent_that_switches():
    teams = [Team("a", periods=(1,), switches_to="b"), Team("b", periods=(1,))]
    scene = Probe(teams, areas=3, max_step=20, events=[(150, "switch", 0)])
    text = advice(scene, warmup_steps="auto")
    assert "spare_seats" not in text
    steps = int(re.search(r"warmup_steps=(\d+)", text)[1])
    assert play(scene, warmup_steps=steps).shape == (6, 100)


def test_uneven_areas_are_met_with_the_numbers_that_fit():
    scene = Probe([Team("a", size=2), Team("b", size=3)], areas=4, max_step=20)
    text = advice(scene, areas=3, warmup_steps="auto")
    assert "one of [1, 2, 4]" in text
    assert "warmup_steps" not in text
    assert play(scene, 2, areas=4).shape == (4, 2)


REFUSED = ["collector", "_reset", "_x", "", "next", "done", "shape", "device", "step_count"]
ODD = ["reward", "action", "observation", "a.b", "keys", "batch_size", "agents", "é ?=/"]


@pytest.mark.parametrize("name", REFUSED + ODD)
def test_a_behaviour_name_works_or_the_advice_does(name):
    scene = Probe([Team(f"{name}?team=0"), Team("z?team=0")], areas=2, rates={"end": 0.05})
    options = {}
    if name in REFUSED:
        options["group_map"] = eval(re.search(r"(lambda .*)\.$", advice(scene))[1])
    env = plain_env(LocalEnvironment(scene), **options)
    groups = env.group_map
    for transform in (StepCounter(), InitTracker(), RewardSum()):
        env = env.append_transform(transform)
    check_env_specs(env, break_when_any_done=False)
    (data,) = Collector(env, frames_per_batch=8, total_frames=8)
    assert [data[group, "observation"][0, 0, 0, oracle.BODY] for group in sorted(groups)] in (
        [0, 1],
        [1, 0],
    )


def test_frequent_cuts_are_reported_once_and_both_remedies_end_them(caplog):
    scene = Probe([Team(size=3)], areas=4, rates={"end": 0.03})
    copies = Probe([Team(size=3)], areas=4, rates={"end_area": 0.02})
    play(scene, 60, areas=4)
    play(copies, 60, areas=1)
    assert [("areas=." in line, "areas='agents'" in line) for line in caplog.messages] == [
        (True, True)
    ] * 2
    caplog.clear()
    for data in (play(scene, 80, areas="agents"), play(copies, 80, areas=4)):
        assert data["next", "done"].sum() > 50
        assert not data["next", "truncated"].any()
    play(copies, 40, areas=4, max_steps=2)
    assert not caplog.messages


def test_agents_with_an_area_each_stay_apart_when_they_respawn():
    scene = Probe([Team("a", size=2), Team("b")], areas=2, rates={"respawn": 0.03})
    data = play(scene, 60, areas="agents")["next"]
    assert data["done"].sum() > 20
    assert ((data["a", "seat_state"] > 0) & (data["b", "seat_state"] > 0)).sum() == 0


@pytest.mark.parametrize(
    ("grouped", "areas", "mixes"), [(False, 4, True), (True, 4, False), (False, "agents", False)]
)
def test_areas_that_mix_are_reported_once_and_both_remedies_part_them(
    grouped, areas, mixes, caplog
):
    team = Team(size=5, periods=(1,), grouped=grouped)
    seats = play(Probe([team], rates={"die": 0.03, "end_area": 0.005}), 200, areas=areas)["agents"]
    arena, idle = seats["observation"][..., oracle.AREA], ~seats["mask"]
    mixed = arena.masked_fill(idle, -1).amax(-1) > arena.masked_fill(idle, 99).amin(-1)
    assert mixed.any() == mixes
    assert sum("SimpleMultiAgentGroup" in line for line in caplog.messages) == mixes
