"""What a script stores when it reads only the root's flags, held to the game's own ledger."""

import copy
import logging
import pickle
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from pettingzoo.classic import rps_v2
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.envs import (
    Compose,
    EnvBase,
    MarlGroupMapType,
    ParallelEnv,
    PettingZooWrapper,
    RewardSum,
    SerialEnv,
    StepCounter,
    Transform,
    TransformedEnv,
    UnityMLAgentsWrapper,
)

from tests.systems import START_METHOD
from tests.training.test_bounds import Arms
from tests.unity.oracle import SERIAL
from torchrl_groupstack import FlattenBranches, as_vmas, make_unity_env
from torchrl_groupstack.standin import Ledger, LocalEnvironment, Probe, Team
from torchrl_groupstack.training import flat_keys
from torchrl_groupstack.vmas.keys import SeatState

ONE_GROUP = MarlGroupMapType.ALL_IN_ONE_GROUP
ACTION = ("agents", "action")


def game(events=(), areas=1, **team):
    return LocalEnvironment(Probe([Team(**team)], areas=areas, events=events))


def direct(unity, **options):
    return make_unity_env(unity, **{"warmup_steps": 0, "areas": 1, **options})


def wrapped(unity, **options):
    return as_vmas(UnityMLAgentsWrapper(unity), ONE_GROUP, **options)


def in_a_batch(unity):
    return as_vmas(SerialEnv(1, lambda: UnityMLAgentsWrapper(next(unity))), ONE_GROUP)


class Halved(Transform):
    """Stands for any transform of the action."""

    def __init__(self):
        super().__init__(in_keys_inv=[ACTION], out_keys_inv=[ACTION])

    def _inv_apply_transform(self, action):
        return action / 2


def noting(env):
    """A random policy whose log-probability and note both repeat its action's first number."""

    def policy(tensordict):
        node = tensordict.get("agents") if ACTION in env.action_keys else tensordict
        env.rand_action(tensordict)
        first = node["action"].reshape(*node.shape, -1)[..., 0].float()
        node["action_log_prob"], node["note"] = first.clone(), first.clone()
        return tensordict

    return policy


def collected(env, steps, **options):
    frames = steps * env.batch_size.numel()
    collector = Collector(env, noting(env), frames_per_batch=frames, **options)
    batch = next(iter(collector)).clone()
    collector.shutdown()
    return batch


def sent_for(seats, unity, kind="continuous"):
    """The action that the game got for the observation that each row shows."""
    sent = {each.serial: getattr(each, kind) for each in unity.ledger.decisions}
    serials = seats["observation"][..., SERIAL].long()
    return torch.tensor([sent[s] for s in serials.flatten().tolist()]).view(*serials.shape, -1)


@pytest.mark.parametrize("make", [direct, wrapped])
@pytest.mark.parametrize(
    ("wrap", "scale"),
    [
        (lambda env: env, 1),
        (lambda env: TransformedEnv(env, RewardSum()), 1),
        (lambda env: TransformedEnv(TransformedEnv(env, Halved()), RewardSum()), 2),
        (lambda env: env.append_transform(Compose(RewardSum(), Halved())), 2),
    ],
)
@pytest.mark.parametrize("play", [collected, lambda env, steps: env.rollout(steps, noting(env))])
def test_every_stored_action_is_the_one_in_force(make, wrap, scale, play):
    unity = game(size=3, periods=(1, 2, 5))
    steps = play(wrap(make(unity)), 12)
    seats = steps["agents"]
    assert (~seats["mask"]).sum() == 6 + 9
    torch.testing.assert_close(seats["action"], scale * sent_for(seats, unity))
    assert seats["action_log_prob"].equal(seats["action"][..., 0])
    assert seats["note"].equal(seats["action"][..., 0])
    if "episode_reward" in seats:
        after = steps["next", "agents"]
        torch.testing.assert_close(after["episode_reward"], after["reward"].cumsum(-3))


@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: TransformedEnv(env, RewardSum())])
def test_a_decision_is_held_over_the_end_of_its_area_and_between_batches(wrap):
    unity = game(size=2, periods=(1, 7))
    env = wrap(direct(unity, max_steps=3))
    collector = Collector(env, noting(env), frames_per_batch=5, total_frames=20, device="cpu")
    seats = torch.cat([batch.clone() for batch in collector], -1)["agents"]
    torch.testing.assert_close(seats["action"], sent_for(seats, unity))


def test_flat_keys_and_flattened_branches_hold_their_own_form_of_the_action():
    unity = game(size=2, periods=(1, 4), continuous=0, branches=(3, 4))
    env = flat_keys(direct(unity, areas="agents").append_transform(FlattenBranches()))
    steps = collected(env, 12)
    sent = sent_for(steps, unity, "discrete")
    assert (~steps["mask"]).sum() == 9
    assert steps["action"].equal(4 * sent[..., 0] + sent[..., 1])
    assert steps["note"].equal(steps["action"].float())


@pytest.mark.parametrize("summed", [False, True])
def test_a_serial_env_holds_all_that_the_policy_wrote(summed):
    games = [game(size=2, periods=(1, 4)) for _ in range(2)]  # The first only gives the specs.
    each = iter(games)
    env = SerialEnv(1, lambda: direct(next(each)))
    steps = collected(TransformedEnv(env, RewardSum()) if summed else env, 9)
    seats = steps["agents"]
    torch.testing.assert_close(seats["action"], sent_for(seats, games[1]))
    assert seats["action_log_prob"].equal(seats["action"][..., 0])
    assert seats["note"].equal(seats["action"][..., 0])


def slow_pair(ledger):
    scene = Probe([Team(size=2, periods=(1, 4))], areas=1)
    return direct(LocalEnvironment(scene, ledger=ledger), max_steps=5)


@pytest.mark.parametrize("buffers", [True, False])
def test_a_bare_parallel_env_stores_the_action_in_force(buffers, tmp_path):
    path = tmp_path / "ledger"
    env = ParallelEnv(
        1, partial(slow_pair, path), mp_start_method=START_METHOD, use_buffers=buffers
    )
    collected(env, 2)  # The collector closes it, and the next one starts it again.
    seats = collected(env, 12)["agents"]
    assert (~seats["mask"]).sum() == 9
    sent = sent_for(seats, SimpleNamespace(ledger=Ledger.load(path)))
    torch.testing.assert_close(seats["action"], sent)
    assert seats["action_log_prob"].equal(seats["action"][..., 0])


@pytest.mark.parametrize("limit", [None, 5])
def test_a_collector_that_hands_the_env_a_copy_stores_the_action_in_force(limit, monkeypatch):
    unity = game(size=2, periods=(1, 4))
    env = TransformedEnv(direct(unity), RewardSum())
    # With no GPU, every move makes a copy, as one between devices does.
    move = TensorDict.to
    monkeypatch.setattr(TensorDict, "to", lambda *args, **kwargs: move(*args, **kwargs).clone())
    steps = collected(env, 12, policy_device="cpu", env_device="cpu:0", max_frames_per_traj=limit)
    seats = steps["agents"]
    assert (~seats["mask"]).sum() == 9
    torch.testing.assert_close(seats["action"], sent_for(seats, unity))
    assert seats["action_log_prob"].equal(seats["action"][..., 0])


def test_a_step_counter_inside_a_serial_env_ends_the_seats():
    env = SerialEnv(2, lambda: TransformedEnv(direct(game(size=2, periods=(1,))), StepCounter(3)))
    states = env.rollout(9)["next", "agents", "seat_state"]
    assert (states[:, :, :-1] == SeatState.PLAYING).all()
    assert (states[:, :, -1] == SeatState.CUT).all()


@pytest.mark.parametrize("kind", [SerialEnv, ParallelEnv])
def test_as_vmas_sees_through_a_batched_env_who_waits(kind):
    options = {"mp_start_method": START_METHOD} if kind is ParallelEnv else {}
    batched = kind(2, lambda: UnityMLAgentsWrapper(game(size=2, periods=(1, 3))), **options)
    seats = collected(as_vmas(batched, ONE_GROUP), 9)["agents"]
    assert seats["mask"][..., 1].tolist() == [[True, False, False] * 3] * 2
    for key in ("observation", "action"):
        slow = seats[key][:, :, 1]
        assert slow.equal(slow[:, ::3].repeat_interleave(3, 1))
        assert not slow[:, 0].equal(slow[:, 3])


@pytest.mark.parametrize("areas", [None, [True, False]])
def test_a_reset_ends_the_decisions_of_its_own_envs(areas):
    def take_turns():
        turns = PettingZooWrapper(rps_v2.env(), categorical_actions=True, use_mask=True)
        return as_vmas(turns, ONE_GROUP)

    def step(state, choice):
        return env.step(state.set(ACTION, torch.full((2, 2), choice)))

    env = SerialEnv(2, take_turns)
    state = env.step_mdp(step(env.step_mdp(step(env.reset(), 1)), 1))  # Each player has moved.
    state = env.reset(None if areas is None else state.set("_reset", torch.tensor(areas)[:, None]))
    waiting = step(state, 2)[ACTION][:, 1]
    assert waiting.tolist() == ([2, 2] if areas is None else [2, 1])


def test_a_seat_without_an_agent_repeats_nothing():
    unity = game([(2, "die", 0)], size=2, grouped=True, periods=(1,))
    seats = collected(direct(unity), 8)["agents"][0]
    dead = seats["action"][seats["seat_state"][..., 0] == SeatState.TERMINATED]
    assert len(dead.unique(dim=0)) == len(dead) > 3


@pytest.mark.parametrize("make", [direct, wrapped, lambda unity: direct(unity, max_steps=3)])
def test_a_decision_is_held_in_a_masked_game(make):
    unity = game(size=2, periods=(1, 4), continuous=0, branches=(5, 5), masked=True)
    seats = collected(make(unity), 12)["agents"]
    assert (~seats["mask"]).sum() >= 9
    assert seats["action"].equal(sent_for(seats, unity, "discrete"))


@pytest.mark.parametrize("make", [direct, wrapped])
def test_step_takes_its_argument_by_name(make):
    env = make(game(size=2))
    assert "next" in env.step(tensordict=env.rand_action(env.reset()))


@pytest.mark.parametrize("make", [direct, wrapped])
@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: TransformedEnv(env, RewardSum())])
def test_an_env_that_nothing_else_holds_can_step(make, wrap):
    twin = wrap(make(game(size=2)))
    step = twin.rand_action(twin.reset())
    stepped = wrap(make(game(size=2))).step(step)
    assert stepped["next", "agents", "mask"].all()


@pytest.mark.parametrize("way", ["direct", "wrapped", "outside"])
def test_holding_keeps_the_gradients_and_the_policys_own_tensors(way):
    each = (game(size=2, periods=(1, 3)) for _ in range(2))
    env = (
        in_a_batch(each)
        if way == "outside"
        else {"direct": direct, "wrapped": wrapped}[way](next(each))
    )
    network = torch.nn.Linear(6, 2)
    policy = TensorDictModule(lambda x: network(x).tanh(), [("agents", "observation")], [ACTION])
    env.rollout(5, policy)[ACTION].sum().backward()
    same = torch.zeros(2)
    env.rollout(5, lambda step: step.set(ACTION, same.add_(0.1).expand(*env.batch_size, 2, 2)))
    torch.testing.assert_close(same, torch.full((2,), 0.5))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_of_an_env_steps_itself(duplicate):
    env = TransformedEnv(as_vmas(Arms()), StepCounter(2))
    twin = duplicate(env)
    del env
    last = twin.rollout(2)["next", "agents", "seat_state"][-1]
    assert (last == SeatState.INTERRUPTED).all()


@pytest.mark.parametrize("make", [direct, wrapped])
@pytest.mark.parametrize("is_partial", [False, True])
def test_an_env_that_played_in_inference_mode_resets_outside_it(make, is_partial):
    env = make(game(size=2, periods=(1, 4)))
    with torch.inference_mode():
        env.rollout(2)
    flags = env.full_done_spec.zero().set("_reset", torch.ones(*env.batch_size, 1, dtype=bool))
    start = env.reset(flags if is_partial else None)
    assert env.rollout(3, auto_reset=False, tensordict=start).shape[-1] == 3


def test_an_env_without_seats_keeps_the_step_of_its_other_base_class():
    class Marking(EnvBase):
        def step(self, tensordict):
            return super().step(tensordict).set("marked", torch.tensor(True))

    class Both(TransformedEnv, Marking):
        pass

    assert Both(Arms()).rollout(1)["marked"].all()


# The root's flags.


@pytest.mark.parametrize("make", [direct, wrapped])
@pytest.mark.parametrize(("event", "terminated"), [("end", True), ("interrupt", False)])
def test_the_root_is_terminated_when_a_termination_ends_the_episode(make, event, terminated):
    after = make(game([(3, event, 0)], size=3, periods=(1,))).rollout(9)["next"].reshape(-1)[-1]
    assert (bool(after["terminated"]), bool(after["truncated"])) == (terminated, not terminated)
    assert (after["agents", "seat_state"] == SeatState.TERMINATED).sum() == terminated


@pytest.mark.parametrize(("last", "terminated"), [("end", True), ("interrupt", False)])
def test_an_earlier_death_does_not_make_a_time_out_terminal(last, terminated):
    unity = game([(3, "die", 0), (6, last, 1)], size=2, grouped=True, periods=(1,))
    after = direct(unity).rollout(9)["next"][0]
    assert after["done"].flatten().tolist() == [False] * 4 + [True]
    assert after["terminated"].flatten().tolist() == [False] * 4 + [terminated]


def test_a_death_at_the_time_limit_leaves_it_a_truncation():
    unity = game([(4, "die", 0)], size=2, grouped=True, periods=(1,))
    after = direct(unity, max_steps=3).rollout(9)["next"][0, -1]
    assert after["agents", "seat_state"].flatten().tolist() == [SeatState.TERMINATED, SeatState.CUT]
    assert (bool(after["terminated"]), bool(after["truncated"])) == (False, True)


@pytest.mark.parametrize("wrap", [TransformedEnv, lambda env, it: env.append_transform(it)])
def test_a_step_counter_gives_what_max_steps_gives(wrap):
    def play(env):
        torch.manual_seed(0)
        return collected(env, 14).exclude("step_count", ("next", "step_count"))

    def unity():
        return game([(5, "end", 0)], size=2, periods=(1, 2))

    counted = play(wrap(direct(unity(), agent_flags=True), StepCounter(3)))
    limited = play(direct(unity(), agent_flags=True, max_steps=3))
    assert (counted["next", "agents", "seat_state"] == SeatState.CUT).sum() >= 7
    assert (counted == limited).all()


def test_a_step_counter_interrupts_the_agents_of_as_vmas():
    env = TransformedEnv(wrapped(game(size=2, periods=(1,)), agent_flags=True), StepCounter(3))
    seats = env.rollout(9)["next", "agents"]
    assert seats["seat_state"][..., 0].tolist() == [[1, 1], [1, 1], [3, 3]]
    assert seats["truncated"][..., 0].tolist() == [[False] * 2] * 2 + [[True] * 2]
    assert seats["done"].equal(seats["truncated"])


# Forbidden choices.


def masked(branches, areas=2):
    return game(areas=areas, size=2, continuous=0, branches=branches, masked=True, periods=(1,))


def heedless(env):
    spec = env.full_action_spec[ACTION]
    return lambda step: step.set(ACTION, type(spec).rand(spec))


@pytest.mark.parametrize("branches", [(4,), (3, 4)])
@pytest.mark.parametrize("way", ["direct", "wrapped", "inside", "outside"])
def test_only_the_forbidden_choices_are_replaced_and_the_stored_ones_stay(way, branches, caplog):
    games = [masked(branches) for _ in range(2)]
    each = iter(games)
    env = {
        "direct": lambda: direct(games[1]),
        "wrapped": lambda: wrapped(games[1]),
        "inside": lambda: SerialEnv(1, lambda: wrapped(next(each))),
        "outside": lambda: in_a_batch(each),
    }[way]()
    with caplog.at_level(logging.WARNING, "torchrl_groupstack"):
        seats = env.rollout(60, heedless(env))["agents"]
    assert games[1].ledger.illegal_actions == 0
    stored = seats["action"].view(*seats.shape, -1)
    starts = torch.tensor([0, branches[0]][: len(branches)])
    allowed = seats["action_mask"].gather(-1, stored + starts)
    sent = sent_for(seats, games[1], "discrete")
    assert (sent == stored).equal(allowed)
    assert 0.2 < allowed.float().mean() < 0.8
    assert len(sent[..., -1][~allowed[..., -1]].unique()) == 4
    assert ["make_actor" in line for line in caplog.messages] == [True]


@pytest.mark.parametrize("way", ["direct", "wrapped", "flat", "outside", "processes"])
def test_random_actions_need_no_replacing(way, caplog):
    def batched(kind, **options):
        each = kind(2, lambda: UnityMLAgentsWrapper(masked((3, 4))), **options)
        return as_vmas(each, ONE_GROUP)

    env = {
        "direct": lambda: direct(masked((3, 4))),
        "wrapped": lambda: wrapped(masked((3, 4))),
        "flat": lambda: flat_keys(direct(masked((3, 4)), areas="agents")),
        "outside": lambda: batched(SerialEnv),
        "processes": lambda: batched(ParallelEnv, mp_start_method=START_METHOD),
    }[way]()
    frames = 20 * env.batch_size.numel()
    collector = Collector(TransformedEnv(env, StepCounter(7)), frames_per_batch=frames)
    steps = next(iter(collector))
    collector.shutdown()
    seats = steps if way == "flat" else steps["agents"]
    assert seats["action_mask"].gather(-1, seats["action"] + torch.tensor([0, 3])).all()
    assert len(seats["action_mask"].reshape(-1, 7).unique(dim=0)) > 15
    assert not [line for line in caplog.messages if "forbids" in line]


def test_a_partial_reset_keeps_the_masks_of_the_other_envs():
    games = [masked((4,)), masked((4,)), masked((4,))]
    each = iter(games)
    env = as_vmas(SerialEnv(2, lambda: UnityMLAgentsWrapper(next(each))), ONE_GROUP)
    state = env.reset()
    for _ in range(20):
        state = env.step_mdp(env.step(heedless(env)(state)))
        state = env.reset(state.set("_reset", torch.tensor([[True], [False]])))
    assert len(games[2].ledger.decisions) >= 80
    assert games[2].ledger.illegal_actions == 0
