"""The rows equal the game's own ledger, and those of Unity's trainer."""

import csv
from itertools import cycle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.decisions import oracle
from tests.decisions.oracle import SERIAL, Seen
from tests.decisions.playing import as_rows, check_trajectories, found_mates, play
from torchrl_groupstack import DecisionCollector
from torchrl_groupstack.errors import PlayerError
from torchrl_groupstack.standin import SCENES, LocalEnvironment, Probe, Sensor, Team, write_build
from torchrl_groupstack.standin.scenes import make_scene
from torchrl_groupstack.standin.scenes.probe import VERBS


class Overheard(LocalEnvironment):
    """Keeps its messages, in the form that the oracle reads."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.heard = []

    def reset(self):
        super().reset()
        self._hear(was_reset=True)

    def step(self):
        super().step()
        self._hear(was_reset=False)

    def _hear(self, was_reset):
        message = {
            name: [
                Seen(
                    steps.agent_id[i], steps.group_id[i], int(serial), float(steps.reward[i]), done
                )
                for done, steps in zip((False, True), self.get_steps(name), strict=True)
                for i, serial in enumerate(steps.obs[0][:, SERIAL])
            ]
            for name in self.behavior_specs
        }
        self.heard.append((was_reset, message))


def check_against_ledger(batches, ledger, *, stamped):
    rows = as_rows(batches)
    check_trajectories(rows)
    rows.sort(key=lambda row: (row.behavior, row.team, row.agent_id))
    truth = sorted(ledger.transitions, key=lambda it: (it.behavior.split("?"), it.agent_id))
    assert [
        (
            f"{row.behavior}?team={row.team}",
            row.agent_id,
            row.group_id,
            row.action,
            row.terminated,
            row.interrupted,
        )
        for row in rows
    ] == [
        (
            it.behavior,
            it.agent_id,
            it.group_id,
            [*it.continuous, *it.discrete],
            it.done and not it.interrupted,
            it.interrupted,
        )
        for it in truth
    ]
    rewards = [[(it.reward, it.group_reward) for it in side] for side in (rows, truth)]
    np.testing.assert_allclose(*rewards, atol=1e-5)
    if stamped:
        serials = [(row.seen[SERIAL], row.next_seen[SERIAL]) for row in rows]
        assert serials == [(it.serial, it.next_serial) for it in truth]
    assert ledger.illegal_actions == 0


@pytest.mark.parametrize("scene", SCENES)
def test_each_scene_equals_its_ledger(scene):
    unity = LocalEnvironment(scene, shuffle=True)
    collector = DecisionCollector(unity, decisions_per_batch=37, reset_when_done=scene == "waits")
    batches = play(collector, 70)
    assert len(unity.ledger.transitions) > 20
    check_against_ledger(batches, unity.ledger, stamped=isinstance(make_scene(scene), Probe))


def test_a_behaviour_that_the_policy_earns_is_collected():
    met = []

    def policy(behavior, team, specs):
        met.append((behavior, team, specs["observation"].shape))
        return (lambda data: {"action": torch.ones(len(data), 1)}) if behavior == "Miner" else None

    unity = LocalEnvironment("earned")
    batches = play(DecisionCollector(unity, policy, decisions_per_batch=8), 60)
    assert met == [("Miner", 0, (6,)), ("Boss", 1, (8,))]
    assert {behavior for behavior, _ in batches} == {"Miner", "Boss"}
    check_against_ledger(batches, unity.ledger, stamped=True)


teams = st.lists(
    st.fixed_dictionaries(
        {
            "size": st.integers(1, 5),
            "grouped": st.booleans(),
            "periods": st.lists(st.sampled_from([0, 1, 2, 3, 5]), min_size=1, max_size=3),
            "offset": st.integers(0, 1),
            "starts_at": st.sampled_from([0, 0, 4]),
            "spawn_period": st.sampled_from([0, 0, 6]),
            "switches_to": st.booleans(),
        }
    ),
    min_size=1,
    max_size=2,
)
events = st.lists(
    st.tuples(st.integers(0, 50), st.sampled_from(VERBS), st.integers(0, 19)),
    min_size=15,
    max_size=60,
)


@settings(max_examples=25)
@given(
    teams,
    events,
    st.fixed_dictionaries(
        {
            "areas": st.integers(1, 3),
            "max_step": st.sampled_from([0, 7]),
            "ignores_reset": st.booleans(),
            "register_delay": st.sampled_from([0, 3]),
        }
    ),
    st.sampled_from([(), (3,), (2, 3)]),
    st.sampled_from([1, 7, 50, 10_000]),
    st.sets(st.integers(0, 40), max_size=2),
)
def test_any_schedule_equals_its_ledger(teams, events, options, branches, size, resets):
    cast = [
        Team(
            f"Probe?team={number}",
            branches=branches,
            masked=True,
            **team | {"switches_to": f"Other?team={number}" if team["switches_to"] else None},
        )
        for number, team in enumerate(teams)
    ]
    rates = {"pay": 0.3, "pay_group": 0.1, "request": 0.6}
    unity, batches = Overheard(Probe(cast, rates=rates, events=events, **options), shuffle=True), []
    with DecisionCollector(unity, decisions_per_batch=size, mates=True) as collector:
        for step in range(45):
            if step in resets:
                collector.reset()
            batches += collector.step()
    assert all(len(batch) >= size for _, batch in batches)
    batches += collector.flush()
    check_against_ledger(batches, unity.ledger, stamped=True)
    assert found_mates(batches) == oracle.mates(unity.heard)


@pytest.mark.parametrize("name", ["solo", "teams", "dungeon", "rates", "switch"])
def test_a_trace_gives_the_rows_of_unitys_trainer(traces, name):
    path, sizes = traces / f"{name}-1.trace", cycle([1, 40, 7, 500])
    unity, batches = Overheard(path), []
    collector = DecisionCollector(unity, decisions_per_batch=lambda _: next(sizes), mates=True)
    with pytest.raises(PlayerError, match="recording has ended"):
        batches.extend(collector)
    batches += collector.flush()
    rows = as_rows(batches)
    check_trajectories(rows)
    found = [
        (
            f"{row.behavior}?team={row.team}",
            row.agent_id,
            row.group_id,
            row.seen[SERIAL],
            row.reward,
            row.group_reward,
            row.terminated or row.interrupted,
            row.interrupted,
            row.next_seen[SERIAL],
        )
        for row in rows
    ]
    with path.with_suffix(".csv").open() as file:
        truth = [(line[0], *map(float, line[1:])) for line in list(csv.reader(file))[1:]]
    assert sorted(found) == sorted(truth)
    assert found_mates(batches) == oracle.mates(unity.heard)


def first_ending(period, events):
    """The outcome of body 0's first ending, in a team of three, and the game's ledger."""
    team = Team(size=3, grouped=True, periods=(period,))
    unity = LocalEnvironment(Probe([team], areas=1, events=events))
    ((_, batch),) = play(DecisionCollector(unity, decisions_per_batch=1000, mates=True), 12)
    ends = batch["next", "terminated"][:, 0] & (batch["agent_id"][:, 0] == 0)
    return batch[ends][0], unity.ledger


@pytest.mark.parametrize(("period", "tick"), [(1, 1), (1, 4), (5, 2), (5, 7)])
def test_the_dead_see_the_outcomes_of_the_decisions_made_beside_their_last(period, tick):
    row, ledger = first_ending(period, [(tick, "die", 0)])
    message = {it.serial: it.message for it in ledger.decisions}
    made = message[int(row["observation"][SERIAL])]
    following = min(number for number in message.values() if number > made)
    for side, expected in ((row, made), (row["next"], following)):
        serials = side["mates", "observation"][:, SERIAL].tolist()
        assert [message[serial] for serial in serials] == [expected] * 2
    assert row["next", "info", "outlived"]


@pytest.mark.parametrize(
    ("events", "outlived", "missed"),
    [
        ([(6, "die", 0), (8, "pay_group", 1)], True, True),
        ([(6, "pay_group", 1), (7, "die", 0)], True, False),
        ([(6, "die", 0), (8, "pay_group", 1), (8, "end", 1), (8, "end", 2)], True, True),
        ([(8, "die", 0), (8, "pay_group", 1), (8, "end", 1), (8, "end", 2)], True, True),
        ([(6, "die", 0), (8, "end", 1), (8, "end", 2)], True, False),
        ([(8, "pay_group", 1), (8, "end", 0), (8, "end", 1), (8, "end", 2)], False, False),
    ],
)
def test_the_dead_are_told_what_their_group_earned_before_it_next_decided(events, outlived, missed):
    row, ledger = first_ending(5, events)
    paid, info = sum(payment.amount for payment in ledger.payments), row["next", "info"]
    assert info["outlived"] == outlived
    assert info["missed_group_reward"].item() == pytest.approx(paid if missed else 0)
    assert (info["group_reward"] + info["missed_group_reward"]).item() == pytest.approx(paid)


def test_a_slow_mate_stays_whole_over_many_batches():
    unity = Overheard(Probe([Team(size=2, grouped=True, periods=(1, 30))], areas=10))
    batches = play(DecisionCollector(unity, decisions_per_batch=20, mates=True), 70)
    assert found_mates(batches) == oracle.mates(unity.heard)


def test_a_mate_shows_the_action_and_id_of_its_decision():
    team = Team(size=3, grouped=True, periods=(1, 2, 3), branches=(4,))
    unity = LocalEnvironment(Probe([team], rates={"die": 0.02}))
    ((_, batch),) = play(DecisionCollector(unity, decisions_per_batch=10_000, mates=True), 40)
    mates, made = (
        batch["mates"][batch["mates", "mask"]],
        {it.serial: it for it in unity.ledger.decisions},
    )
    truth = [made[serial] for serial in mates["observation"][:, SERIAL].tolist()]
    assert len(truth) > 200
    assert mates["action", "continuous"].tolist() == [list(it.continuous) for it in truth]
    assert mates["action", "discrete"].tolist() == [it.discrete[0] for it in truth]
    assert mates["agent_id"][:, 0].tolist() == [it.agent_id for it in truth]


@pytest.mark.parametrize(("pixel_dtype", "top"), [(torch.float32, 1), (torch.uint8, 255)])
def test_each_sensor_arrives_whole_under_its_key(tmp_path, pixel_dtype, top):
    sensors = {
        "pixels": Sensor((3, 4, 5)),  # Package 3 sends this one scrambled.
        "stamp": Sensor((6,)),
        "entities": Sensor((5, 4)),
        "pixels_1": Sensor((8, 10, 3), png=True, channels_first=False),
        "goal": Sensor((2,), goal=True),
    }
    scene = Probe([Team(sensors=list(sensors.values()))], rates={"end": 0.05})
    collector = DecisionCollector(
        write_build(scene, tmp_path), decisions_per_batch=1000, pixel_dtype=pixel_dtype
    )
    ((_, batch),) = play(collector, 20)
    assert collector.package_version == "3.0.0"
    assert collector.sensor_shapes == {"Probe": [(3, 4, 5), (6,), (5, 4), (3, 8, 10), (2,)]}
    assert collector.goal_sensors == {"Probe": [4]}
    specs = collector.specs["Probe"]
    assert all(specs[key].is_in(batch[key][0]) for key in specs.keys(True, True))
    assert batch["next", "terminated"].any()
    for side in (batch, batch["next"]):
        serials = side["observation"][:, SERIAL].long().numpy()
        true = {
            key: torch.as_tensor(sensor.pattern(serials, position, channels_first=True)).float()
            for position, (key, sensor) in enumerate(sensors.items())
        }
        assert torch.equal(side["observation"][:, 6:], true["goal"])
        assert torch.equal(side["entities"], true["entities"])
        for key in ("pixels", "pixels_1"):
            assert side[key].dtype == pixel_dtype
            torch.testing.assert_close(side[key] / top, true[key], atol=1e-6, rtol=0)
