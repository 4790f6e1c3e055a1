"""as_vmas on real games whose observations are boards and images, or whose players take turns."""

import pytest
import torch
from pettingzoo.butterfly.cooperative_pong import cooperative_pong
from pettingzoo.butterfly.pistonball import pistonball
from pettingzoo.classic.connect_four import connect_four
from pettingzoo.classic.tictactoe import tictactoe
from torchrl.envs import OpenSpielEnv, PettingZooWrapper, SerialEnv, check_env_specs

from tests.stacking.envs import ALL, EACH
from torchrl_groupstack import as_vmas
from torchrl_groupstack.training import DecisionGAE, MaskedPPOLoss, make_actor, make_critic
from torchrl_groupstack.vmas.keys import SeatState

GAMES = {
    "tic-tac-toe": (tictactoe.env, (2, 3, 3), torch.float32),
    "connect four": (connect_four.env, (2, 6, 7), torch.float32),
    "pistonball": (lambda: pistonball.parallel_env(n_pistons=4), (3, 457, 120), torch.uint8),
    "cooperative pong": (
        lambda: cooperative_pong.parallel_env(render_mode="rgb_array"),
        (3, 280, 480),
        torch.uint8,
    ),
}


@pytest.mark.parametrize("name", GAMES)
def test_boards_and_images_are_sensors_that_train(name):
    make, shape, dtype = GAMES[name]
    game, is_board = make(), dtype == torch.float32
    env = as_vmas(PettingZooWrapper(game, use_mask=is_board, seed=0), ALL)
    assert env.sensor_shapes == {"agents": [shape]}
    actor, critic = make_actor(env, "agents"), make_critic(env, "agents")
    with torch.no_grad():
        steps = env.rollout(4 if is_board else 2, actor)
    pixels = steps["next", "agents", "pixels"][-1]
    assert pixels.dtype == env.observation_spec["agents", "pixels"].dtype == dtype
    assert pixels.any()
    for row, agent in enumerate(game.possible_agents):
        own = game.observe(agent)["observation"] if is_board else game.unwrapped.observe(agent)
        assert pixels[row].movedim(0, -1).equal(torch.tensor(own.copy()).to(dtype))

    losses = MaskedPPOLoss("agents", actor, critic)(DecisionGAE("agents", critic)(steps))
    (losses["loss_objective"] + losses["loss_critic"]).backward()
    for module in (actor, critic):
        first = next(weight for weight in module.parameters() if weight.ndim == 4)
        assert first.grad.isfinite().all()
        assert first.grad.any()


@pytest.mark.parametrize("own_groups", [ALL, EACH, {"agents": ["player_1", "player_0"]}])
@pytest.mark.parametrize("game", ["tic_tac_toe", "kuhn_poker"])
def test_mask_follows_the_current_player(game, own_groups):
    env = as_vmas(OpenSpielEnv(game, group_map=own_groups), ALL)
    check_env_specs(env)
    players = torch.tensor([1, 0] if isinstance(own_groups, dict) else [0, 1])
    steps = env.rollout(20, break_when_any_done=False)
    for side in (steps, steps["next"]):
        assert side["agents", "mask"].equal(side["current_player"][:, None] == players)
    assert steps["agents", "mask"].sum(-1).eq(1).all()
    assert steps["agents", "seat_state"].eq(SeatState.PLAYING).all()
    ended = steps["next"][steps["next", "done"].squeeze(-1)]
    assert ended["agents", "seat_state"].unique().tolist() == [SeatState.TERMINATED]


@pytest.mark.parametrize("library", ["OpenSpiel", "PettingZoo"])
def test_a_waiting_player_stores_no_forbidden_move(library):
    if library == "OpenSpiel":
        game = OpenSpielEnv("tic_tac_toe")
    else:
        game = PettingZooWrapper(tictactoe.env(), use_mask=True, seed=0)
    seats = as_vmas(game, ALL).rollout(20, break_when_any_done=False)["agents"]
    assert seats["action_mask"].gather(-1, seats["action"][..., None]).all()
    if library == "PettingZoo":  # It allows a waiting player everything, so the move stands.
        assert seats["action"][1:5:2, 0].equal(seats["action"][0:4:2, 0])


def test_players_who_move_at_once_are_all_asked():
    assert as_vmas(OpenSpielEnv("matrix_rps")).reset()["agents", "mask"].all()


def test_a_batched_env_hides_the_turns(caplog):
    as_vmas(SerialEnv(1, lambda: OpenSpielEnv("tic_tac_toe")))
    assert "inside each worker" in caplog.text
