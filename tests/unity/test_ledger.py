"""Every transition that a collector sees is one that the game played."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchrl.envs import MarlGroupMapType

from tests.unity import oracle
from tests.unity.plain import plain_env
from torchrl_groupstack.standin import PROBES, LocalEnvironment, Probe, Team
from torchrl_groupstack.standin.scenes import make_scene
from torchrl_groupstack.standin.scenes.probe import VERBS

LATE = dict.fromkeys(("rates", "late", "switch", "grid"), 60)


def play(scene, steps, seed=0, shuffle=False, **options):
    unity = LocalEnvironment(scene, seed=seed, shuffle=shuffle)
    env = plain_env(unity, **options)
    data = oracle.collect(env, unity, steps)
    since = data["message"][0, 0].item()
    finished = oracle.check_against_ledger(data, env.group_map, unity.ledger, since)
    assert unity.ledger.illegal_actions == 0
    return env, data, unity.ledger, list(finished.values())


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("scene", PROBES)
def test_each_scene_equals_its_ledger(scene, shuffle):
    *_, finished = play(scene, 120, int(shuffle), shuffle, warmup_steps=LATE.get(scene, 0))
    assert len(finished) >= 100
    assert any(transition.terminated for transition in finished)
    assert any(transition.reward for transition in finished)


@pytest.mark.parametrize("scene", ["solo", "teams", "unequal", "dungeon", "respawn"])
def test_the_right_areas_cut_nobody_short(scene):
    *_, ledger, finished = play(scene, 150)
    interruptions = {t.serial for t in ledger.transitions if t.interrupted}
    assert {t.serial for t in finished if t.truncated} == interruptions


@pytest.mark.parametrize(
    ("scene", "options"),
    [
        ("solo", {"areas": 1}),
        ("solo", {"areas": lambda behavior, team, agent, group: agent < 5}),
        ("dungeon", {"areas": 2, "spare_seats": 1}),
        ("dungeon", {"areas": lambda behavior, team, agent, group: agent % 3}),
        ("rates", {"areas": 1}),
        ("teams", {"areas": lambda behavior, team, agent, group: (team, group % 3)}),
        ("teams", {"group_map": MarlGroupMapType.ALL_IN_ONE_GROUP}),
        ("unequal", {"group_map": MarlGroupMapType.ONE_GROUP_PER_AGENT}),
        ("teams", {"group_map": lambda seat: "front" if seat.endswith("0") else "back"}),
        ("switch", {"areas": 2, "group_map": MarlGroupMapType.ALL_IN_ONE_GROUP}),
    ],
)
def test_no_choice_of_areas_or_groups_gives_a_wrong_transition(scene, options):
    *_, finished = play(scene, 80, shuffle=True, warmup_steps=LATE.get(scene, 0), **options)
    assert any(transition.area_ended for transition in finished)


@pytest.mark.parametrize("scene", ["teams", "grid", "camera", "food", "sorter"])
def test_each_sensor_arrives_whole_under_its_key(scene):
    env, data, *_ = play(scene, 40, shuffle=True, warmup_steps=LATE.get(scene, 0))
    for group, team in zip(env.group_map, make_scene(scene).teams, strict=True):
        shown = data["next", group][data["next", group, "observation"][..., oracle.SERIAL] > 0]
        serials = shown["observation"][:, oracle.SERIAL].long().numpy()
        sensors = [
            torch.as_tensor(sensor.pattern(serials, position, channels_first=True)).float()
            for position, sensor in enumerate(team.sensors)
        ]
        assert shown["done"].any()
        assert env.sensor_shapes[group] == [values.shape[1:] for values in sensors]
        vectors = torch.cat([values for values in sensors if values.ndim == 2], dim=1)
        assert torch.equal(shown["observation"][:, 6:], vectors[:, 6:])
        for values in sensors:
            if key := {3: "entities", 4: "pixels"}.get(values.ndim):
                assert torch.equal(shown[key], values)


@pytest.mark.parametrize("periods", [(5,), (2, 6, 3), (1, 7, 0)])
def test_the_dead_are_paid_what_their_group_earns_later(periods):
    team = Team(size=3, grouped=True, periods=periods)
    rates = {"pay_group": 0.1, "die": 0.02, "end_area": 0.01, "interrupt_area": 0.003}
    env, data, ledger, _ = play(Probe([team], rates=rates), 200, warmup_steps=20)
    paid, due = zip(*oracle.posthumous_pay(data, env.group_map, ledger), strict=True)
    assert paid == due
    assert sum(amount > 0 for amount in paid) > 10


@pytest.mark.parametrize("periods", [(5,), (2, 7, 3)])
def test_the_dead_are_paid_though_team_mates_restart_alone(periods):
    team = Team(size=3, grouped=True, periods=periods)
    rates = {"pay_group": 0.2, "die": 0.02, "end": 0.02, "end_area": 0.01}
    env, data, ledger, _ = play(Probe([team], rates=rates), 200, warmup_steps=20)
    paid, due = zip(*oracle.posthumous_pay(data, env.group_map, ledger), strict=True)
    assert paid == due
    assert sum(amount > 0 for amount in paid) > 10


teams = st.lists(
    st.fixed_dictionaries(
        {
            "size": st.integers(1, 3),
            "grouped": st.booleans(),
            "periods": st.lists(st.sampled_from([0, 1, 2, 3, 5]), min_size=1, max_size=3),
            "offset": st.integers(0, 1),
            "branches": st.sampled_from([(), (3,), (2, 3)]),
            "starts_at": st.sampled_from([0, 0, 0, 4]),
            "switches": st.booleans(),
        }
    ),
    min_size=1,
    max_size=2,
)
events = st.lists(
    st.tuples(st.integers(0, 50), st.sampled_from(VERBS), st.integers(0, 11)),
    min_size=15,
    max_size=60,
)


@settings(max_examples=50)
@given(
    teams,
    events,
    st.integers(1, 2),
    st.sampled_from([0, 7]),
    st.booleans(),
    st.booleans(),
    st.sampled_from([0, 3]),
)
def test_any_schedule_equals_its_ledger(
    teams, events, areas, max_step, ignores_reset, one_area, delay
):
    cast = []
    for number, team in enumerate(teams):
        team = dict(team)
        other = f"Other?team={number}" if team.pop("switches") else None
        cast.append(Team(f"Probe?team={number}", masked=True, switches_to=other, **team))
    # Every body visits both of its behaviours during the warm-up, and the schedule comes after.
    bodies = range(areas * sum(team.size for team in cast))
    tour = [(tick, "switch", body) for tick in (10, 20) for body in bodies]
    rates = {"pay": 0.3, "pay_group": 0.1, "request": 0.6}

    def warmed_up(events):
        scene = Probe(
            cast,
            areas,
            max_step,
            ignores_reset,
            register_delay=delay,
            rates=rates,
            events=[*tour, *events],
        )
        unity = LocalEnvironment(scene, shuffle=True)
        return plain_env(unity, areas=1 if one_area else "auto", warmup_steps=25), unity

    start = warmed_up([])[1].game.source.academy.tick
    env, unity = warmed_up([(start + tick, verb, body) for tick, verb, body in events])
    data = oracle.collect(env, unity, 40)
    oracle.check_against_ledger(data, env.group_map, unity.ledger, data["message"][0, 0].item())
