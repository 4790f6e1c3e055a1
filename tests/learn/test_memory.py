"""What the learners' buffers hold, what that costs, and the estimate of it."""

import io
import tracemalloc

import pytest
import torch
from tensordict import TensorDict
from torch.utils._python_dispatch import TorchDispatchMode

from torchrl_groupstack import DecisionCollector
from torchrl_groupstack.errors import OptionError
from torchrl_groupstack.learn.config.settings import BehaviorSettings
from torchrl_groupstack.learn.learners.buffer import Buffer
from torchrl_groupstack.learn.learners.learner import make_learner, make_policy
from torchrl_groupstack.learn.learners.needs import memory_needed
from torchrl_groupstack.learn.learners.replay import Replay
from torchrl_groupstack.learn.learners.trajectories import Trajectories
from torchrl_groupstack.standin import LocalEnvironment, Probe, Sensor, Team
from torchrl_groupstack.training import AgentSpec

CPU = torch.device("cpu")


def collect(team, rounds, policy=None, size=1, **options):
    game = LocalEnvironment(Probe([team], **options))
    act = policy and (lambda *_: policy.act)
    with DecisionCollector(game, act, decisions_per_batch=size, mates=team.grouped) as collector:
        return [batch for _ in range(rounds) for _, batch in collector.step()]


def test_rows_come_back_whole_though_their_group_grows():
    sensors = (Sensor((6,)), Sensor((2, 3, 4)), Sensor((3, 2)))
    team = Team(size=5, grouped=True, periods=(1, 2, 7), sensors=sensors, branches=(3,))
    batches, held, taken = collect(team, 40, areas=2, rates={"die": 0.02}), Trajectories(4), []
    assert batches[0]["mates"].shape[1] < batches[-1]["mates"].shape[1]
    for number, batch in enumerate(batches):
        held.add(batch)
        if number % 9 == 8:
            taken += held.take()[:].unbind(0)
    assert held.held == sum(map(len, batches)) - len(taken)
    sent = {row["observation"][2].item(): row for batch in batches for row in batch.unbind(0)}
    assert len(taken) > 100
    for row in taken:
        truth = sent.pop(row["observation"][2].item())
        for key, values in truth.exclude(("next", "done"), ("next", "truncated")).items(True, True):
            found = row[key]
            if "mates" in key:
                assert not found[len(values) :].any()
                found = found[: len(values)]
            assert torch.equal(found, values), key


def test_smaller_groups_may_follow_larger_ones():
    """Each actor pads `mates` to its own largest group."""
    held = Trajectories(1)
    for size in (4, 2):
        for batch in collect(Team(size=size, grouped=True, periods=(1,)), 30, areas=2):
            held.add(batch)
            rows = held.take()[:]
    assert rows["mates", "mask"].tolist() == [[True, False, False]] * len(batch)
    for key, values in batch["mates"].items():
        assert torch.equal(rows["mates", key][:, :1], values), key
        assert not rows["mates", key][:, 1:].any(), key


@pytest.mark.parametrize("group", [1, 10])
def test_a_row_costs_little_more_than_its_own_frame(group):
    team = Team(
        size=group, grouped=group > 1, periods=(1,), sensors=(Sensor((6,)), Sensor((3, 48, 48)))
    )
    batches, held = collect(team, 25, areas=10 // group), Trajectories(3)
    for batch in batches:  # The scene's own frames repeat.
        for side in (batch, batch["next"]):
            for rows in (side, side.get("mates", side)):
                rows["pixels"][..., 0, 0, 0] = rows["observation"][..., 2]
    tracemalloc.start()
    for batch in batches:
        held.add(batch)
    rows, (_, peak) = held.take(), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 1 < peak / (len(rows) * batch["pixels"][0].nbytes) < 1.35


def test_episodes_are_tallied_with_their_team_mates_rewards():
    team, held = Team(size=3, grouped=True, periods=(1,)), Trajectories(3)
    batches = collect(team, 30, size=7, areas=1, rates={"pay": 0.5}, max_step=9)
    episodes = [episode for batch in batches for episode in held.add(batch)][:3]
    total = sum(episode.reward for episode in episodes)
    assert total
    assert len({episode.id for episode in episodes}) == 3
    for episode in episodes:
        assert episode.mates_reward == pytest.approx(total - episode.reward)


def add(replay, **entries):
    """Add one trajectory."""
    rows = TensorDict(entries).auto_batch_size_(1)
    replay.add(Buffer.of(rows), torch.arange(len(rows)) == len(rows) - 1)


def test_a_full_replay_drops_its_oldest_rows_also_after_loading():
    def drawn(replay):
        rows = replay.sample(400)
        return set(rows["number"][rows["real"]].tolist())

    replay, smaller = Replay(8, 2), Replay(6, 2)
    for start in (0, 3, 6):
        add(replay, number=torch.arange(3) + start)
    assert drawn(replay) == {3, 4, 5, 6, 7, 8}
    smaller.load_state_dict(replay.state_dict())
    add(smaller, number=torch.tensor([9]))
    assert drawn(smaller) == {6, 7, 8, 9}
    with pytest.raises(OptionError, match=r"GiB.*Lower buffer_size"):
        add(Replay(10**15, 1), number=torch.arange(3))


def test_a_replay_is_saved_with_no_copy_and_without_its_empty_room():
    replay, file = Replay(10**5, 1), io.BytesIO()
    add(replay, observation=torch.rand(100, 100))
    first, second = (replay.state_dict()["rows"]["observation"] for _ in range(2))
    assert first.data_ptr() == second.data_ptr()
    torch.save(replay.state_dict(), file)
    assert first.nbytes < file.tell() < 1.1 * first.nbytes


def test_images_mean_the_same_in_a_replay_whether_they_come_as_bytes_or_floats():
    replay, fifth = Replay(9, 1), torch.full((1, 1, 1, 1), 51, dtype=torch.uint8)
    for pixels in (fifth, torch.full((1, 1, 1, 1), 3.5), fifth):
        add(replay, pixels=pixels)
    held = replay.state_dict()["rows"]["pixels"]
    assert held.flatten().tolist() == pytest.approx([0.2, 3.5, 0.2])


@pytest.mark.parametrize("trainer", ["ppo", "poca", "sac"])
@pytest.mark.parametrize(
    ("spec", "network"),
    [
        (AgentSpec([(300,)], 2), {"num_layers": 4, "memory": {"memory_size": 256}}),
        (AgentSpec([(3, 40, 40), (20, 6)], 2), {"vis_encode_type": "resnet"}),
        (AgentSpec([(9,), (2,)], 2, goal_sensors=[1]), {"hidden_units": 64}),
    ],
)
def test_the_estimate_of_the_weights_is_close(trainer, spec, network):
    settings = BehaviorSettings(trainer_type=trainer, network_settings=network)
    learner = make_learner(make_policy(settings, spec), settings, CPU)
    learnt = sum(it.nbytes for group in learner.optimizer.param_groups for it in group["params"])
    slow = learner.loss.critic.targets.parameters() if trainer == "sac" else ()
    expected = 4 * learnt + sum(weight.nbytes for weight in slow)
    found = memory_needed(settings, spec)["network_settings.hidden_units"]
    assert found == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize(
    ("given", "key"),
    [
        ({"hyperparameters": {"buffer_size": 10**9}}, "hyperparameters.buffer_size"),
        ({"network_settings": {"hidden_units": 10**9}}, "network_settings.hidden_units"),
        ({"network_settings": {"num_layers": 10**9}}, "network_settings.num_layers"),
        (
            {"network_settings": {"memory": {"memory_size": 10**6}}},
            "network_settings.memory.memory_size",
        ),
        (
            {"reward_signals": {"rnd": {"network_settings": {"hidden_units": 10**6}}}},
            "reward_signals.rnd.network_settings.hidden_units",
        ),
        (
            {"trainer_type": "sac", "hyperparameters": {"batch_size": 10**7}},
            "hyperparameters.batch_size",
        ),
    ],
)
def test_the_estimate_names_the_key_that_is_too_large(given, key):
    settings = BehaviorSettings.model_validate({"trainer_type": "ppo"} | given)
    needs = memory_needed(settings, AgentSpec([(3, 84, 84)], 2))
    assert max(needs, key=needs.get) == key
    assert needs[key] > 2**40


class NoDoubles(TorchDispatchMode):
    """Apple's MPS has no float64."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        assert getattr(result, "dtype", None) != torch.float64, function
        return result


@pytest.mark.parametrize("trainer", ["ppo", "poca", "sac"])
def test_an_update_uses_no_float64(trainer):
    network = {"normalize": True, "hidden_units": 8}
    settings = BehaviorSettings(
        trainer_type=trainer,
        hyperparameters={"batch_size": 32} | ({"steps_per_update": 30} if trainer == "sac" else {}),
        network_settings=network | {"memory": {"sequence_length": 4, "memory_size": 4}},
        reward_signals={"extrinsic": {}, "curiosity": {"network_settings": network}},
    )
    policy, held = make_policy(settings, AgentSpec([(6,)], 2)), Trajectories(4)
    learner = make_learner(policy, settings, CPU)
    with NoDoubles():
        for batch in collect(Team(size=2, grouped=True, periods=(1,)), 10, policy, areas=3):
            held.add(batch)
        assert "Losses/Policy Loss" in learner.learn(held.take(), step=48)


def test_a_buffer_stays_on_the_cpu_and_gives_its_rows_on_the_device():
    rows = TensorDict(observation=torch.rand(4, 3), action=torch.rand(4, 2), batch_size=[4])
    buffer = Buffer.of(rows).to(torch.device("meta"))
    assert all(values.is_meta for values in buffer[torch.tensor([[1, 2]])].values())
    assert torch.equal(buffer.column("action"), rows["action"])
