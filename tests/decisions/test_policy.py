"""What a policy is given, what is kept of what it writes, and what is refused."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.data import LazyTensorStorage, ReplayBuffer, SliceSampler, Unbounded
from torchrl.envs.utils import ExplorationType, exploration_type
from torchrl.modules import LSTMModule, set_recurrent_mode

from tests.decisions.oracle import SERIAL
from tests.decisions.playing import as_rows, column, pairs, play, scripted
from tests.unity.canned import Row, ends, rows
from torchrl_groupstack import DecisionCollector
from torchrl_groupstack.errors import DataError, LayoutError
from torchrl_groupstack.standin import LocalEnvironment, Probe, Team

MIXED = Probe(
    [Team(size=3, periods=(1, 2, 0))], rates={"end": 0.05, "respawn": 0.03, "interrupt": 0.02}
)


def always(module):
    return lambda behavior, team, specs: module


def writing(**entries):
    return always(lambda data: {"action": torch.zeros(len(data), 1), **entries})


def test_the_policy_sees_only_those_who_asked_and_its_actions_reach_them():
    calls = []

    def act(data):
        calls.append((column(data, "agent_id"), column(data, "is_init"), torch.is_grad_enabled()))
        data["action"] = data["observation"] / 1024
        data["extra", "double"] = data["observation"].double() * 2
        data["observation"].zero_()

    script = rows(0, 1, 2), [ends(1)], rows(2, 1), rows(1, 0, 2)
    collector, unity = scripted(*script, policy=always(act))
    ((behavior, batch),) = play(collector, 4)
    assert calls == [([0, 1, 2], [True] * 3, False), ([2, 1], [False, True], False)]
    assert unity.received == {0: [100 / 1024], 1: [301 / 1024], 2: [302 / 1024]}
    assert pairs(batch) == [(100, 400), (101, 201), (301, 401), (102, 302), (302, 402)]
    assert torch.equal(batch["extra", "double"], batch["observation"].double() * 2)
    assert (behavior, collector.decisions) == ("Probe", {("Probe", 0): 5})


def test_those_who_wait_at_a_batchs_edge_get_the_new_weights():
    weight = torch.zeros(1)
    policy = always(lambda data: {"action": weight.expand(len(data), 1)})
    collector, _ = scripted(*[rows(0)] * 5, policy=policy, size=2)
    first = next(collector)[1]
    weight += 1
    assert column(next(collector)[1], "action") == [1, 1]
    assert column(first, "action") == [0, 0]


@pytest.mark.parametrize("kind", [None, ExplorationType.DETERMINISTIC])
def test_policies_explore_unless_told_otherwise(kind):
    seen = []
    policy = always(lambda data: seen.append(exploration_type()) or {"action": torch.zeros(1, 1)})
    play(
        scripted(rows(0), rows(0), policy=policy, **{"exploration_type": kind} if kind else {})[0],
        2,
    )
    assert seen == [kind or ExplorationType.RANDOM]


@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize("mates", [False, True])
def test_state_follows_the_agent_and_starts_at_zero(declared, mates):
    def policy(behavior, team, specs):
        if declared:
            specs["sum"] = Unbounded(1)
        return act

    def act(data):
        total = data["sum"] if declared else data.get("sum", 0)
        total += data["observation"][:, SERIAL, None]
        return TensorDict({"action": torch.zeros(len(data), 2), ("next", "sum"): total}, len(data))

    unity, sums = LocalEnvironment(MIXED, shuffle=True), {}
    batches = play(DecisionCollector(unity, policy, decisions_per_batch=13, mates=mates), 100)
    for it in unity.ledger.transitions:
        sums[it.next_serial] = sums.setdefault(it.serial, 0) + it.serial
    batch = torch.cat([batch for _, batch in batches])
    serials = batch["observation"][:, SERIAL]
    assert column(batch, "sum") == [sums[serial] for serial in serials.tolist()]
    assert torch.equal(batch["next", "sum"][:, 0], batch["sum"][:, 0] + serials)
    assert 20 < batch["is_init"].sum() < len(batch) / 2


def test_torchrls_lstm_gives_each_episode_what_it_would_alone():
    lstm = LSTMModule(6, 4, in_key="scaled", out_key="features")
    module = TensorDictSequential(
        TensorDictModule(torch.sin, ["observation"], ["scaled"]),
        lstm,
        TensorDictModule(torch.nn.Linear(4, 2), ["features"], ["action"]),
    )
    unity = LocalEnvironment(MIXED, shuffle=True)
    batches = play(DecisionCollector(unity, always(module), decisions_per_batch=20), 40)
    batch = torch.cat([batch for _, batch in batches])
    for trajectory in batch["collector", "traj_ids"].unique():
        episode = batch[batch["collector", "traj_ids"] == trajectory]
        torch.testing.assert_close(episode["features"], lstm.lstm(episode["scaled"][None])[0][0])
    _, later = batches[3]
    later["is_init"] = later["next", "done"].roll(1, 0)
    with set_recurrent_mode(True):
        torch.testing.assert_close(module(later.clone())["features"], later["features"])


def test_a_slice_sampler_draws_consecutive_decisions():
    sampler = SliceSampler(slice_len=3, traj_key=("collector", "traj_ids"))
    buffer = ReplayBuffer(storage=LazyTensorStorage(1000), sampler=sampler, batch_size=90)
    for _, batch in play(DecisionCollector(LocalEnvironment(MIXED), decisions_per_batch=80), 50):
        buffer.extend(batch)
    slices = buffer.sample().view(30, 3)
    assert torch.equal(slices["next", "observation"][:, :-1], slices["observation"][:, 1:])


def test_an_opponent_plays_and_stays_out_of_the_batch():
    learning = 0

    def policy(behavior, team, specs):
        def act(data):
            own = (
                {"log_prob": torch.zeros(len(data))}
                if team == learning
                else {"script": torch.ones(len(data), 2)}
            )
            return {"action": torch.zeros(len(data), 3, dtype=torch.int32), **own}

        return act

    collector = DecisionCollector(
        LocalEnvironment("teams", rates={}),
        policy,
        decisions_per_batch=24,
        record=lambda behavior, team: team == learning,
        mates=lambda behavior: behavior == "SoccerTwos",
    )
    with collector:
        for learning in (0, 1, 0):
            _, batch = next(collector)
            assert column(batch, "team") == [learning] * 24
            assert {"log_prob", "mates", "script"} & set(batch.keys()) == {"log_prob", "mates"}
            assert batch["action"].dtype == torch.int64
    assert collector.decisions == {("SoccerTwos", 0): 72, ("SoccerTwos", 1): 72}


def test_no_trajectory_spans_decisions_that_were_not_recorded():
    answers = iter([True, False, True, True])
    collector, _ = scripted(*[rows(0)] * 5, record=lambda behavior, team: next(answers))
    batches = play(collector, 5)
    assert pairs(batches[0][1]) == [(100, 200), (300, 400), (400, 500)]
    assert [row.truncated for row in as_rows(batches)] == [True, False, True]


def test_each_behaviour_has_its_own_batch_size_asked_anew():
    sizes = {"A": iter([1, 3, 9]), "B": iter([4])}
    message = [
        Row(0, behavior="A?team=0"),
        Row(1, behavior="B?team=0"),
        Row(2, behavior="B?team=1"),
    ]
    collector, _ = scripted(*[message] * 5, size=lambda behavior: next(sizes[behavior], 9))
    found = [[(name, column(it, "team")) for name, it in collector.step()] for _ in range(5)]
    assert found == [[], [("A", [0])], [("B", [0, 0, 1, 1])], [], [("A", [0, 0, 0])]]


def test_masks_are_turned_round_and_an_ending_has_none():
    script = [Row(0, forbidden=(0, 2, 3, 4))], [Row(0, forbidden=(1, 3))], [ends(0, forbidden=(0,))]
    ((_, batch),) = play(scripted(*script, continuous=0, branches=(2, 3))[0], 3)
    assert batch["action_mask"].int().tolist() == [[0, 1, 1, 1, 1], [1, 0, 1, 0, 1]]
    assert batch["next", "action_mask"].int().tolist() == [[1, 0, 1, 0, 1], [1, 1, 1, 1, 1]]


def test_a_forbidden_choice_stays_in_the_batch_and_out_of_the_game(caplog):
    team = Team(size=2, continuous=0, branches=(3, 4), masked=True, periods=(1,))
    unity = LocalEnvironment(Probe([team], areas=2))

    def policy(data):
        return {"action": torch.tensor([1, 2]).expand(len(data), 2)}

    ((_, batch),) = play(DecisionCollector(unity, lambda *_: policy, decisions_per_batch=999), 30)
    assert unity.ledger.illegal_actions == 0
    assert (batch["action"] == torch.tensor([1, 2])).all()
    sent = {decision.serial: decision.discrete for decision in unity.ledger.decisions}
    sent = torch.tensor([sent[serial] for serial in batch["observation"][:, SERIAL].tolist()])
    allowed = batch["action_mask"][:, [1, 3 + 2]]
    assert (sent == batch["action"]).equal(allowed)
    assert 0.2 < allowed.float().mean() < 0.8
    assert caplog.text.count("forbids") == 1


def test_an_ending_closes_one_decision_at_most():
    script = (
        [ends(5), Row(0)],
        [ends(0, sees=1), ends(0, sees=2), ends(7), Row(0, reward=9)],
        rows(0),
    )
    ((_, batch),) = play(scripted(*script)[0], 3)
    assert (pairs(batch), column(batch, "next", "reward")) == ([(100, 1), (200, 300)], [0, 0])


NAN = torch.tensor([[0], [torch.nan]])


@pytest.mark.parametrize(
    ("policy", "branches", "error", "text"),
    [
        (writing(action=NAN), (), DataError, "Agent 8 of behaviour 'Probe.team=0' was given NaN"),
        (
            writing(action=torch.zeros(2)),
            (),
            DataError,
            r"has shape \[2\], .* needs shape \[2, 1\]",
        ),
        (always(lambda data: data), (), DataError, "The action 'action' is missing"),
        (always(lambda data: NAN), (), DataError, "returned a Tensor"),
        (writing(action=torch.tensor([0, 3])), (3,), DataError, "Agent 8 .* choice 3 .* 0 to 2"),
        (writing(action=torch.tensor([-1, 0])), (3,), DataError, "Agent 4 .* choice -1"),
        (writing(action=torch.zeros(2)), (3,), DataError, "Pass integers"),
        (writing(scale=torch.ones(1)), (), DataError, r"'scale' as \[1\].* each of the 2 agents"),
        (writing(note="hello"), (), DataError, "'note' as a str"),
        (writing(team=NAN), (), LayoutError, "'team', a name that the collector uses"),
        (writing(next={"reward": NAN}), (), LayoutError, "a name that the collector uses"),
        (writing(next={"observation": NAN}), (), LayoutError, "a name that the collector uses"),
        (always("net"), (), LayoutError, "returned a str"),
    ],
)
def test_a_wrong_output_is_named_and_reaches_no_player(policy, branches, error, text):
    collector, unity = scripted(
        rows(4, 8), policy=policy, continuous=0 if branches else 1, branches=branches
    )
    with pytest.raises(error, match=text):
        next(collector)
    assert (unity.closed, unity.received) == (True, {})


def test_an_entry_keeps_its_shape():
    widths = iter([3, 1])
    policy = always(lambda _: {"action": torch.zeros(1, 1), "x": torch.zeros(1, next(widths))})
    with pytest.raises(DataError, match=r"float32\[1\] for each agent, but it was float32\[3\]"):
        next(scripted(rows(0), rows(0), policy=policy)[0])


@pytest.mark.parametrize("other", ["Probe?team=0", "Probe?team=1"])
def test_rows_of_one_batch_need_the_same_entries(other):
    def act(data):
        return {"action": torch.zeros(1, 1)} | ({"x": torch.zeros(1)} if data["agent_id"] else {})

    script = [Row(0)], [Row(1, behavior=other)], [ends(0), ends(1, behavior=other)]
    with pytest.raises(LayoutError, match=r"only some have \[\('x',\)\].* record="):
        next(scripted(*script, policy=always(act), size=2)[0])


@pytest.mark.parametrize(
    ("message", "text"),
    [
        ([Row(3, sees=torch.nan)], "Agent 3 .* NaN or infinity in sensor 0"),
        ([ends(3, shared=torch.inf)], "Agent 3 .* NaN or infinity in its group reward"),
        (rows(2, 3, 3), "Agent 3 .* two decisions in one message"),
    ],
)
def test_a_wrong_row_is_named(message, text):
    collector, unity = scripted(rows(3), message)
    with pytest.raises(DataError, match=text):
        next(collector)
    assert unity.closed


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"decisions_per_batch": 0}, "decisions_per_batch gives 0"),
        ({"decisions_per_batch": 1e3}, "a whole number"),
        ({"policy": torch.nn.Identity()}, "lambda behavior, team, specs: module"),
        ({"record": False}, "must be a function"),
        ({"pixel_dtype": torch.int8}, "pixel_dtype"),
        ({"players": 2}, "needs a build's path"),
        ({"spare_seats": 2}, "no areas, seats or warm-up"),
    ],
)
def test_a_wrong_option_is_refused_before_anything_starts(options, text):
    with pytest.raises(LayoutError, match=text):
        DecisionCollector(**{"decisions_per_batch": 8, **options})
