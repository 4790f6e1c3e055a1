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

    assert [row.reward for row in run(Pays(3), 2)[1]] == paid


def doing(verb, *arguments):
    """Two areas, each with a group of two and a loner."""

    class Does(Count):
        def bodies(self):
            return [Body(super(Does, self).bodies()[0].behavior, group) for group in (0, 0, None)]

        def awake(self):
            self.total = np.zeros(6)

        def update(self):
            getattr(self.academy, verb)(*arguments)

    return run(Does(2), 2)[1]


@pytest.mark.parametrize(
    ("bodies", "paid"),
    [(0, [2, 2, 0, 0, 0, 0]), ([3, 4, 5], [0, 0, 0, 2, 2, 0]), ([], [0] * 6)],
)
def test_each_group_of_the_bodies_is_paid_once(bodies, paid):
    assert [row.group_reward for row in doing("add_group_reward", bodies, 2)] == paid


def test_a_mask_picks_from_the_amounts_of_all_bodies():
    rows = doing("add_reward", np.arange(6) % 2 == 1, np.arange(6))
    assert [row.reward for row in rows] == [0, 1, 0, 3, 0, 5]


def test_a_body_listed_twice_ends_once():
    assert sum(row.done for row in doing("end", [1, 1])) == 1


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (("end", [True, False]), r"6 bodies with bool\[2\].*mask\[academy.area\]"),
        (("end", np.where([1, 0])), "Pass their numbers"),
        (("request", 6), "Pass their numbers"),
        (("add_reward", [0, 1], np.ones(6)), r"shape \(6,\) for 2 bodies"),
        (("add_group_reward", 2, 1), "no group"),
        (("add_group_reward", [0, 3], [1, 2]), "one amount"),
    ],
)
def test_a_wrong_call_is_named(call, text):
    with pytest.raises(DataError, match=text):
        doing(*call)


def test_a_wrong_declaration_is_named():
    with pytest.raises(LayoutError, match=r"shape=4 .* \[4\]"):
        Sensor(4)
    with pytest.raises(LayoutError, match=r"branches=3 .* \[3\]"):
        Behavior("A", [Sensor([1])], branches=3)
    with pytest.raises(LayoutError, match="needs a Behavior"):
        Body("A")


@pytest.mark.parametrize(
    ("hook", "value", "error", "text"),
    [
        ("observe", [np.zeros(2)], DataError, r"observe\(\) gave shapes \[\(2,\)\].*\[\(2, 1\)\]"),
        ("forbidden", np.zeros((2, 2)), DataError, r"forbidden\(\) gave .*\[\(2, 3\)\]"),
        ("observe", np.zeros((2, 1)), DataError, "Return a list"),
        ("bodies", [], LayoutError, "needs bodies"),
        ("bodies", None, LayoutError, r"\[Body\(behavior\)\]"),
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
