from pathlib import Path

import pytest
import torch
from tensordict import TensorDict

from torchrl_groupstack.errors import DataError
from torchrl_groupstack.training.networks.poca import POCACritic, team_outcomes
from torchrl_groupstack.training.specs import AgentSpec
from torchrl_groupstack.vmas.keys import SeatState

SPEC = AgentSpec([(5,)], branches=(3,))
ESTIMATES = ("state_value", "baseline")


def flat_rows(mask):
    mask = torch.tensor(mask)
    mates = {"observation": torch.randn(*mask.shape, 5), "action": torch.zeros_like(mask).long()}
    rows = TensorDict(observation=torch.randn(len(mask), 5), batch_size=[len(mask)])
    return rows.set("mates", TensorDict({**mates, "mask": mask}, mask.shape))


def moves(critic, rows, key, index):
    before, changed = critic(rows.clone()), rows.clone()
    changed[key][index] += 1
    after = critic(changed)
    return [not torch.equal(before[name], after[name]) for name in ESTIMATES]


def test_only_the_baseline_sees_the_mates_actions_and_neither_sees_padding_or_its_own():
    critic, rows = POCACritic(SPEC), flat_rows([[True, False]])
    rows["action"] = torch.tensor([0])
    assert moves(critic, rows, "observation", 0) == [True, True]
    assert moves(critic, rows, "action", 0) == [False, False]
    assert moves(critic, rows, ("mates", "observation"), (0, 0)) == [True, True]
    assert moves(critic, rows, ("mates", "action"), (0, 0)) == [False, True]
    assert moves(critic, rows, ("mates", "observation"), (0, 1)) == [False, False]
    assert moves(critic, rows, ("mates", "action"), (0, 1)) == [False, False]


def test_the_order_of_the_mates_does_not_matter():
    critic, rows = POCACritic(SPEC), flat_rows([[True, True, False]] * 4)
    turned = rows.clone().set("mates", rows["mates"][:, [2, 1, 0]])
    for name in ESTIMATES:
        torch.testing.assert_close(critic(rows)[name], critic(turned)[name])


def test_seats_get_the_estimates_of_the_same_agents_as_flat_rows():
    flat, seated = POCACritic(SPEC), POCACritic(SPEC, "team")
    states = [SeatState.PLAYING, SeatState.TERMINATED, SeatState.PLAYING, SeatState.PLAYING]
    seats = TensorDict(
        observation=torch.randn(1, 4, 5),
        action=torch.tensor([[2, 1, 0, 1]]),
        mask=torch.tensor([[True, False, True, True]]),
        seat_state=torch.tensor(states, dtype=torch.int8).view(1, 4, 1),
        batch_size=[1, 4],
    )
    found = seated(TensorDict(team=seats, batch_size=[1]))["team"][0]
    flat.load_state_dict(seated.state_dict())
    for seat, others in ((0, [2, 3]), (2, [0, 3]), (3, [0, 2])):
        row = seats[:, seat].select("observation").set("mates", seats[:, others])
        for name in ESTIMATES:
            torch.testing.assert_close(found[name][seat], flat(row)[name][0])


def test_an_agent_alone_in_its_group_has_no_mates():
    seats = TensorDict(observation=torch.randn(2, 1, 5), batch_size=[2, 1])
    seats["action"] = torch.tensor([[0], [2]])
    found = POCACritic(SPEC, "team")(TensorDict(team=seats, batch_size=[2]))["team"]
    torch.testing.assert_close(found["state_value"], found["baseline"])


def test_the_layers_after_the_attention_start_as_small_as_unitys():
    for layer in POCACritic(SPEC, hidden_units=256).layers[::2]:
        assert layer.weight.std().item() == pytest.approx(0.125**0.5 / 256, rel=0.02)


def test_stored_weights_bring_their_heads_and_their_scale_of_actions():
    spec, rows = AgentSpec([(5,)], continuous=2), flat_rows([[True, True]] * 3)
    rows["mates", "action"] = torch.randn(3, 2, 2)
    wide = POCACritic(spec, hidden_units=256, widest_head=None)
    assert wide.attention.query.weight.shape == (256, 256)
    critic = POCACritic(spec, hidden_units=256, action_scale=3)
    weights = list(critic.parameters())
    critic.load_state_dict({k: v for k, v in wide.state_dict().items() if k != "action_scale"})
    assert all(old is new for old, new in zip(weights, critic.parameters(), strict=True))
    expected = wide(rows.clone())["baseline"]
    assert torch.equal(critic(rows.clone())["baseline"], expected)

    critic.load_state_dict(wide.state_dict() | {"action_scale": torch.tensor(4.0)})
    rows["mates", "action"] /= 4
    assert torch.equal(critic(rows)["baseline"], expected)


def test_a_released_critic_gives_the_estimates_that_it_gave():
    stored = torch.load(Path(__file__).with_name("poca-v1.pt"), weights_only=True)
    settings = {"normalize": True, "hidden_units": 8, "num_layers": 1, "action_scale": 3}
    critic = POCACritic(AgentSpec([(3,)], continuous=2), **settings)
    critic.load_state_dict(stored["state"])
    rows = TensorDict(stored["rows"], [6])
    found = critic(rows.exclude(*ESTIMATES))
    for name in ESTIMATES:
        torch.testing.assert_close(found[name], rows[name])


def test_rows_without_mates_are_refused():
    with pytest.raises(DataError, match="mates=True"):
        POCACritic(SPEC)(flat_rows([[True]]).exclude("mates"))


def test_mates_rewards_count_and_a_return_ends_only_with_the_whole_team():
    mates = TensorDict(
        mask=torch.tensor([[True, True], [True, False], [True, True], [False, False]]),
        terminated=torch.tensor([[True, False], [True, False], [True, True], [False, False]])[
            ..., None
        ],
        reward=torch.tensor([[2.0, 4.0]] * 4)[..., None],
        batch_size=[4, 2],
    )
    terminated = torch.tensor([[True], [True], [False], [True]])
    after = TensorDict(mates=mates, reward=torch.ones(4, 1), terminated=terminated, batch_size=[4])
    after["info", "missed_group_reward"] = torch.tensor([[8.0], [0], [0], [0]])
    reward, ended = team_outcomes(TensorDict(next=after, batch_size=[4]))
    assert reward.flatten().tolist() == [15, 3, 7, 1]
    assert ended.flatten().tolist() == [False, True, False, True]
