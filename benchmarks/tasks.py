"""The learning benchmark's tasks: a game, a user's file, and how long to play."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from games import Gym, Seek, Spread, vmas

from torchrl_groupstack.learn.config.loading import merged
from torchrl_groupstack.standin import make_scene


def file(trainer="ppo", network=None, gamma=0.99, steps=500_000, horizon=64, **hyperparameters):
    return {
        "trainer_type": trainer,
        "hyperparameters": hyperparameters,
        "network_settings": network or {},
        "reward_signals": {"extrinsic": {"gamma": gamma}},
        "max_steps": steps,
        "time_horizon": horizon,
    }


NORMALIZE = {"normalize": True}
DEFAULT = file()
# The settings of Unity's files of these names. Walker's max_steps is 30 million there.
BALL = file("ppo", NORMALIZE, 0.99, 500_000, 1000, batch_size=64, buffer_size=12000)
BALL["hyperparameters"] |= {"beta": 0.001, "lambd": 0.99}
WALKER = file("ppo", NORMALIZE | {"hidden_units": 256, "num_layers": 3}, 0.995, 10**6, 1000)
WALKER["hyperparameters"] |= {"batch_size": 2048, "buffer_size": 20480}
PUSH_BLOCK = file("ppo", {"hidden_units": 256}, 0.99, 2 * 10**6, batch_size=128, buffer_size=2048)
PUSH_BLOCK["hyperparameters"]["beta"] = 0.01
GRID_WORLD = file("ppo", {"num_layers": 1}, 0.9, 500_000, 5, batch_size=32, buffer_size=256)
HALLWAY = file("ppo", {"memory": {}}, 0.99, 10**7, batch_size=128, buffer_size=1024, beta=0.03)
BALL_SAC = file("sac", NORMALIZE | {"hidden_units": 64}, 0.99, 200_000, 1000, batch_size=64)
BALL_SAC["hyperparameters"] |= {"buffer_size": 200_000, "steps_per_update": 10, "init_entcoef": 0.5}
# Files that were tuned for small games under Unity's algorithm.
SMALL = file(network={"hidden_units": 64}, batch_size=256, buffer_size=1280, learning_rate=2e-3)
SMALL["hyperparameters"]["learning_rate_schedule"] = "constant"
SMALL_POCA = SMALL | {"trainer_type": "poca"}
RND = {
    "strength": 0.02,
    "gamma": 0.9,
    "learning_rate": 3e-3,
    "network_settings": {"hidden_units": 64},
}
NOVELTY = merged(SMALL, {"reward_signals": {"rnd": RND}, "hyperparameters": {"beta": 0.01}})
LEAGUE = merged(SMALL, file(network=NORMALIZE, gamma=0.95, buffer_size=2048, lambd=0.9))
LEAGUE["self_play"] = {"save_steps": 4000, "swap_steps": 2000, "team_change": 20000, "window": 5}


@dataclass(frozen=True)
class Task:
    """A run stops after `decisions`, wherever its file's `max_steps` and schedules stand."""

    game: Callable
    file: dict
    decisions: int
    held_out: bool = False  # The recipe was never tuned on it.
    measure: str = "Environment/Cumulative Reward"

    @property
    def has_build(self):
        return self.game.func is not vmas


GROUP = "Environment/Group Cumulative Reward"
MATCH = "against the scripted team"
TASKS = {
    "CartPole": Task(partial(Gym, "CartPole-v1"), DEFAULT, 120_000),
    "Pendulum": Task(
        partial(Gym, "Pendulum-v1"),
        merged(PUSH_BLOCK, {"network_settings": NORMALIZE | {"hidden_units": 128}}),
        120_000,
    ),
    "FrozenLake": Task(partial(Gym, "FrozenLake-v1"), DEFAULT, 150_000),
    "InvertedDoublePendulum": Task(partial(Gym, "InvertedDoublePendulum-v5"), BALL, 100_000),
    "HalfCheetah": Task(partial(Gym, "HalfCheetah-v5"), WALKER, 10**6),
    "navigation": Task(partial(vmas, "navigation", 32), DEFAULT, 200_000),
    "ball": Task(partial(make_scene, "ball"), BALL, 72_000),
    "recall": Task(partial(make_scene, "recall"), HALLWAY, 16_000),
    "sparse, rnd": Task(partial(make_scene, "sparse", areas=32), NOVELTY, 40_000),
    "crew": Task(partial(make_scene, "crew"), SMALL_POCA, 32_000, measure=GROUP),
    "soccer": Task(partial(make_scene, "soccer", areas=32), LEAGUE, 120_000, measure=MATCH),
    "Pendulum, sac": Task(partial(Gym, "Pendulum-v1", 8), BALL_SAC, 50_000),
    "Acrobot": Task(partial(Gym, "Acrobot-v1"), DEFAULT, 120_000, held_out=True),
    "balance": Task(partial(vmas, "balance", 64), DEFAULT | {"max_steps": 10**6}, 10**6, True),
    "spread": Task(partial(Spread, 8), SMALL_POCA, 40_000, held_out=True),
    "masked": Task(partial(make_scene, "masked"), DEFAULT, 100_000, held_out=True),
    "seek": Task(partial(Seek, 16), GRID_WORLD, 40_000, held_out=True),
    "ball, sac": Task(partial(make_scene, "ball"), BALL_SAC, 12_000, held_out=True),
}
