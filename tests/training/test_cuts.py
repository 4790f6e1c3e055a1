"""What the learner sees of a Unity scene, whatever its areas, held to the stand-in's ledger."""

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer, SliceSampler
from torchrl.envs import CatFrames, StepCounter

from tests.unity.plain import plain_env
from torchrl_groupstack.errors import DataError
from torchrl_groupstack.standin import LocalEnvironment, Probe, Team
from torchrl_groupstack.training import DecisionGAE
from torchrl_groupstack.vmas.keys import SeatState

SERIAL = -4  # where a probe's observation holds the number of its row
GAMMA, LMBDA = 0.5, 0.5
HUNT = [Team("Hunter?team=0", size=4, periods=(5,)), Team("Prey?team=1", size=20, periods=(1,))]


def hunt(areas=1, **options):
    """Slow hunters, whose area is cut whenever one of the quick prey restarts."""
    unity = LocalEnvironment(Probe(HUNT, areas=areas, rates={"pay": 0.2, "end": 0.02}))
    return plain_env(unity, areas=areas, warmup_steps=10, **options), unity.ledger


def play(env, steps):
    return env.rollout(steps, break_when_any_done=False)


def learn(steps, group, lmbda=LMBDA):
    """Give each asked row's advantage, or None. A row's value is its serial number."""
    steps = steps.copy()
    info = steps["next", group, "info"]
    steps["next", group, "reward"] = info["individual_reward"] + info["group_reward"]
    keys = [(group, "observation")], [(group, "state_value")]
    critic = TensorDictModule(lambda seen: seen[..., [SERIAL]], *keys)
    seats = DecisionGAE(group, critic, gamma=GAMMA, lmbda=lmbda)(steps)[group]
    asked = seats[seats["mask"]]
    columns = (asked[key].flatten().tolist() for key in ("state_value", "advantage", "loss_mask"))
    return [(int(s), a if known else None) for s, a, known in zip(*columns, strict=True)]


def from_ledger(ledger, serials, lmbda=LMBDA):
    """The same, from the game's own account of these decisions."""
    found = dict.fromkeys(serials)
    for t in reversed(ledger.transitions):
        if t.serial in found:
            future = t.next_serial if t.interrupted or not t.done else 0
            later = 0 if t.done else found.get(t.next_serial) or 0
            found[t.serial] = (
                t.reward + t.group_reward + GAMMA * (future + lmbda * later) - t.serial
            )
    return found


def check_whole(steps, groups, ledger, lmbda=LMBDA):
    """Every decision that the game has answered counts, with its true advantage, and no other."""
    for group in groups:
        ours = dict(learn(steps, group, lmbda))
        assert ours == pytest.approx(from_ledger(ledger, ours, lmbda), abs=1e-2)


def check_nothing_invented(steps, group, ledger):
    ours = [pair for pair in learn(steps, group, lmbda=0) if pair[1] is not None]
    truth = from_ledger(ledger, dict(ours), lmbda=0)
    assert ours
    assert [advantage for _, advantage in ours] == [truth[serial] for serial, _ in ours]


@pytest.mark.parametrize("agent_flags", [True, False])
def test_slow_hunters_learn_from_all_of_their_reward(agent_flags):
    env, ledger = hunt(agent_flags=agent_flags)
    steps = play(env, 150)
    assert (steps["next", "Hunter", "seat_state"] == SeatState.CUT).sum() > 100
    check_whole(steps, env.group_map, ledger)


teams = st.fixed_dictionaries(
    {
        "size": st.integers(1, 3),
        "grouped": st.booleans(),
        "periods": st.lists(st.sampled_from([0, 1, 2, 5]), min_size=1, max_size=3),
        "offset": st.integers(0, 1),
    }
)
verbs = ["end", "interrupt", "die", "revive", "respawn", "end_area", "interrupt_area"]
AREAS = {"right": 2, "one": 1, "wrong": lambda behavior, team, agent, group: agent % 3}


@settings(max_examples=25, phases=[Phase.generate])
@given(
    teams=st.lists(teams, min_size=1, max_size=2),
    events=st.lists(
        st.tuples(st.integers(20, 70), st.sampled_from(verbs), st.integers(0, 11)), min_size=12
    ),
    areas=st.sampled_from(list(AREAS)),
    agent_flags=st.booleans(),
    max_steps=st.sampled_from([None, 7]),
    collects=st.booleans(),
)
def test_any_schedule_teaches_what_its_ledger_says(teams, events, areas, collects, **options):
    cast = [Team(f"Probe?team={number}", **team) for number, team in enumerate(teams)]
    rates = {"pay": 0.3, "pay_group": 0.1, "request": 0.6}
    unity = LocalEnvironment(Probe(cast, 2, rates=rates, events=events), shuffle=True)
    env = plain_env(unity, areas=AREAS[areas], warmup_steps=12, spare_seats=1, **options)
    if not collects:
        steps = play(env, 40)
        check_whole(steps, env.group_map, unity.ledger)
        check_whole(steps.flatten(), env.group_map, unity.ledger)
        return
    frames = 14 * env.batch_size[0]
    for steps in Collector(env, None, frames_per_batch=frames, total_frames=3 * frames):
        check_whole(steps, env.group_map, unity.ledger)
        check_whole(steps.flatten(), env.group_map, unity.ledger)


def test_agents_are_followed_under_transforms_that_cut_and_that_restart_the_observation():
    env, ledger = hunt()
    env = env.append_transform(StepCounter(4))
    env = env.append_transform(CatFrames(2, -1, [("Hunter", "observation")]))
    check_whole(play(env, 60), ["Hunter"], ledger, lmbda=0)


@pytest.mark.parametrize("stamped", [True, False])
def test_steps_that_lie_side_by_side_are_not_joined(stamped):
    env, ledger = hunt(areas=2)
    restarted = torch.cat([env.rollout(9) for _ in range(8)], 1)  # Each begins with a full reset.
    steps = next(iter(Collector(env, None, frames_per_batch=2 * 80)))
    if not stamped:
        for side in (steps, steps["next"], restarted, restarted["next"]):
            del side["Hunter", "decided_at"]
    buffer = ReplayBuffer(
        storage=LazyTensorStorage(160),
        sampler=SliceSampler(slice_len=6, traj_key=("collector", "traj_ids"), strict_length=False),
    )
    buffer.extend(steps.flatten())
    pieces = steps.exclude("collector").split(7, 1)
    for mixed in (restarted, buffer.sample(600), torch.cat(pieces[::-1], 1), steps[:, ::3]):
        check_nothing_invented(mixed, "Hunter", ledger)


def test_steps_that_have_lost_their_seat_states_are_refused():
    steps = play(hunt(agent_flags=True)[0], 5)
    steps = steps.exclude(("Hunter", "seat_state"), ("next", "Hunter", "seat_state"))
    with pytest.raises(DataError, match="lost their 'seat_state'"):
        learn(steps, "Hunter")


@pytest.mark.parametrize(("time", "warnings"), [(3, 1), (30, 0)])
def test_it_warns_once_where_most_decisions_have_no_outcome(time, warnings, caplog):
    steps = play(hunt()[0], time)
    for side in (steps, steps["next"]):
        side["Hunter", "state_value"] = torch.zeros(1, time, 4, 1)
    caplog.clear()
    gae = DecisionGAE("Hunter", None)
    gae(gae(steps))
    assert caplog.text.count("batches of more than 3 steps") == len(caplog.records) == warnings


def test_it_warns_of_shuffled_steps(caplog):
    learn(play(hunt()[0], 30)[:, torch.randperm(30)], "Prey")
    assert "before the steps are shuffled" in caplog.text
