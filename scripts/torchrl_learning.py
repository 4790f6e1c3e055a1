"""Train TorchRL's own scripts with only their env changed, beside a control with exact data.

    python scripts/torchrl_learning.py path/to/rl

Each policy is then scored on a new game, acting without exploration. The controls are:

- the MAPPO tutorial with an area for each ball, where the root's flags are the agent's own;
- MADDPG with each stored action replaced by the one that the game itself had in force;
- IQL with `action_mask` given to its Q-value and exploration modules.
"""

import argparse
import json
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torchrl.collectors
import torchrl.modules
from torchrl.envs import ExplorationType, RewardScaling, set_exploration_type
from torchrl_scripts import forked, play, prepare

from torchrl_groupstack import FlattenBranches, make_unity_env
from torchrl_groupstack.standin import LocalEnvironment
from torchrl_groupstack.standin.scenes.drills import Tracking

SCRIPTS = "sota-implementations/multiagent"
SHORTER = "train.lr=2e-4 logger.backend=null train.num_epochs={} train.minibatch_size={} "
MADDPG = SHORTER.format(2, 100) + "collector.n_iters=15 collector.frames_per_batch=6400"
IQL = SHORTER.format(3, 200) + "collector.n_iters=60 collector.frames_per_batch=1600"
TEST_SEED = 1000
MASK = ("agents", "action_mask")


class Watched(Tracking):
    """Notes the actions for which each tick pays."""

    def __init__(self):
        super().__init__()
        self.in_force = []

    def score(self):
        self.in_force.append(self.academy.continuous.copy())
        super().score()

    def correct(self, batch):
        areas, steps = batch.shape
        actions = torch.as_tensor(np.stack(self.in_force[-steps:]), dtype=torch.float32)
        return batch.set(("agents", "action"), actions.view(steps, areas, 3, 1).transpose(0, 1))


def trained(script, arguments, make_env, constants=None, correct=None):
    """Run a script, and give the policy that it handed to its collector."""
    policies, collector = [], torchrl.collectors.Collector

    def noting(env, policy, **options):
        policies.append(policy)
        if correct:
            postproc = options["postproc"]
            options["postproc"] = lambda batch: correct(postproc(batch))
        return collector(env, policy, **options)

    torchrl.collectors.Collector = noting
    play(script, arguments, lambda max_steps, **_: make_env(max_steps=max_steps), constants or {})
    return policies[0]


def played(env, policy, steps):
    with env, torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        return env.rollout(steps, policy, break_when_any_done=False)


def falls(checkout, seed, control):
    """Falls in 1,000 decisions. Both see 18,000 decisions in a batch, and 1,200 in a minibatch."""
    areas, seeding = 12 if control else 4, torch.manual_seed
    torch.manual_seed = lambda _: seeding(seed)  # The tutorial has its seed written in.
    policy = trained(
        checkout / "tutorials/sphinx-tutorials/multiagent_ppo.py",
        "",
        partial(make_unity_env, LocalEnvironment("ball", seed=seed), areas=areas),
        {"frames_per_batch": 18_000, "minibatch_size": 1_200} if control else {},
    )
    env = make_unity_env(LocalEnvironment("ball", seed=TEST_SEED), areas=areas)
    return 1000 * (played(env, policy, 500)["next", "agents", "seat_state"] == 2).float().mean()


def aim_error(checkout, seed, control):
    """The distance from the target of the seat that decides on every eighth step."""
    scenes = []

    def make_env(**options):
        unity = LocalEnvironment(Watched(), seed=seed)
        scenes.append(unity.game.source)
        env = make_unity_env(unity, **options)
        # On rewards of at most 0.1, not even the control settles in so short a run.
        return env.append_transform(RewardScaling(0, 10, in_keys=[env.reward_key]))

    correct = (lambda batch: scenes[0].correct(batch)) if control else None
    script = checkout / SCRIPTS / "maddpg_iddpg.py"
    policy = trained(script, f"{MADDPG} seed={seed}", make_env, correct=correct)
    env = make_unity_env(LocalEnvironment("tracking", seed=TEST_SEED))
    slow = played(env, policy[0], 64)["agents"][..., -1]
    return (slow["action"] - 0.8 * slow["observation"][..., :1])[slow["mask"]].abs().mean()


def masked_return(checkout, seed, control):
    """An episode's return with the best legal choice, which is how an exported model acts."""

    def make_env(seed, **options):
        env = make_unity_env(LocalEnvironment("masked", seed=seed), **options)
        return env.append_transform(FlattenBranches())

    if control:
        for name in ("QValueModule", "EGreedyModule"):
            masking = partial(getattr(torchrl.modules, name), action_mask_key=MASK)
            setattr(torchrl.modules, name, masking)
    policy = trained(checkout / SCRIPTS / "iql.py", f"{IQL} seed={seed}", partial(make_env, seed))

    def best_legal(tensordict):
        values = policy[0][0](tensordict)["agents", "action_value"]
        best = values.where(tensordict[MASK], -torch.inf).argmax(-1)
        return tensordict.set(("agents", "action"), best)

    with torch.no_grad():
        after = make_env(TEST_SEED).rollout(200, best_legal, break_when_any_done=False)["next"]
    return after["agents", "reward"].sum() / after["done"].sum()


ROWS = {
    "MAPPO tutorial, `ball`: falls in 1,000 decisions": falls,
    "MADDPG, `tracking`: the slowest seat's aim error": aim_error,
    "IQL, `masked`: return": masked_return,
}


def scored(score, checkout, logs, seed, control):
    folder = logs / f"{score.__name__}-{'control' if control else 'ours'}-{seed}"
    result = folder / "score.json"
    if forked(lambda: result.write_text(json.dumps(float(score(checkout, seed, control)))), folder):
        raise SystemExit(f"The run failed. See {folder / 'log.txt'}.")
    return f"{json.loads(result.read_text()):.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="a clone of pytorch/rl")
    parser.add_argument("--only", default="", help="run the rows whose name has this text")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--logs", type=Path, default=Path("runs/torchrl-learning"))
    options = parser.parse_args()
    prepare()
    print("| script, scene and score | only the env changed | control |\n|---|---|---|")
    for name, score in ROWS.items():
        if options.only in name:
            run = partial(scored, score, options.checkout.absolute(), options.logs.absolute())
            seeds = range(options.seeds)
            cells = (", ".join(run(seed, control) for seed in seeds) for control in (False, True))
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
