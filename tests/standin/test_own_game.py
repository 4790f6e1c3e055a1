"""A game written with public names alone, in this process and in another."""

import subprocess
import sys
import threading
from contextlib import closing

import numpy as np
import pytest
from mlagents_envs.environment import UnityEnvironment

from tests.standin.rows import play, run
from torchrl_groupstack.errors import DataError, LayoutError
from torchrl_groupstack.standin import Behavior, Body, LocalEnvironment, Scene, Sensor, write_build


class Count(Scene):
    """Agents count up by their choice, and end on reaching 3."""

    def bodies(self):
        return [Body(Behavior("Count?team=0", [Sensor((1,))], branches=[3]))]

    def awake(self):
        self.total = np.zeros(self.areas)

    def begin(self, bodies):
        self.total[bodies] = 0

    def observe(self, behavior, bodies):
        return [self.total[bodies, None]]

    def forbidden(self, behavior, bodies):
        return [[1, 0, 0]] * len(bodies)

    def update(self):
        self.total += self.academy.discrete[:, 0]
        self.academy.add_reward(self.total >= 3, self.total[self.total >= 3])
        self.academy.end(self.total >= 3)


def test_a_build_plays_the_game_as_this_process_does(tmp_path, free_port):
    build = write_build(Count(areas=3), tmp_path / "it's here", shuffle=True)
    local = LocalEnvironment(Count(areas=3), shuffle=True)
    with closing(UnityEnvironment(build, base_port=free_port)) as env:
        assert play(env, 20, resets=[9]) == play(local, 20, resets=[9])
    assert {(e.decisions, e.reward) for e in local.ledger.episodes} == {
        (2, 3),
        (2, 4),
        (3, 3),
        (3, 4),
    }


SCRIPT = """
import sys
from mlagents_envs.environment import UnityEnvironment
from torchrl_groupstack.standin import Behavior, Body, Scene, Sensor, launch
import beside

class Game(Scene):
    def bodies(self): return [Body(Behavior("Game", [Sensor((1,))], 1))]
    def observe(self, behavior, bodies): return [beside.see(bodies)]
    def update(self): pass

player = launch(Game(2), int(sys.argv[1]))
env = UnityEnvironment(base_port=int(sys.argv[1]))
env.reset()
seen = env.get_steps("Game")[0].obs[0].tolist()
env.close()
print(seen, player.wait())
"""


def test_launch_takes_a_game_from_a_script_and_the_modules_beside_it(tmp_path, free_port):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "beside.py").write_text("def see(bodies): return bodies[:, None] + 7")
    command = [sys.executable, tmp_path / "train.py", str(free_port)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout.endswith("[[7.0], [8.0]] 0\n"), done.stderr


@pytest.mark.parametrize(
    ("bodies", "paid"),
    [(1, [0, 1, 0]), ([], [0, 0, 0]), ((2, 0, 2), [1, 0, 2]), ([True, False, True], [1, 0, 1])],
)
def test_a_verb_takes_numbers_or_a_mask(bodies, paid):
    class Pays(Count):
        def update(self):
            self.academy.add_reward(bodies, 1)
            self.academy.add_group_reward(0, 1)

    rows = run(Pays(3), 2)[1]
    assert [(row.reward, row.group_reward) for row in rows] == [(amount, 0) for amount in paid]


@pytest.mark.parametrize(
    ("hook", "value", "error", "text"),
    [
        ("observe", [np.zeros(2)], DataError, r"observe\(\) gave shapes \[\(2,\)\].*\[\(2, 1\)\]"),
        ("forbidden", np.zeros((2, 2)), DataError, r"forbidden\(\) gave .*\[\(2, 3\)\]"),
        ("bodies", [], LayoutError, "needs bodies"),
    ],
)
def test_a_wrong_hook_is_named(hook, value, error, text):
    with pytest.raises(error, match=text):
        run(type("Wrong", (Count,), {hook: lambda *_: value})(2), 1)


def test_a_scene_that_cannot_travel_is_refused_before_anything_is_written(tmp_path):
    lock = threading.Lock()
    holding, closing_over = Count(), type("Locked", (Count,), {"reset": lambda _: lock.locked()})()
    holding.lock = lock
    for scene in (holding, closing_over):
        with pytest.raises(LayoutError, match=r"lock.* in awake"):
            write_build(scene, tmp_path)
    with pytest.raises(LayoutError, match="an instance of Scene"):
        write_build(Count, tmp_path)
    assert list(tmp_path.iterdir()) == []
