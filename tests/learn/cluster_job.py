"""Train on several Ray nodes, losing a player, an actor and a node. Ray is process-wide."""

import os
import sys
from pathlib import Path
from unittest.mock import patch

import ray
import torch
from ray.cluster_utils import Cluster

from tests.learn.conftest import SMALL, Recorder
from tests.parallel.arena import Arena
from torchrl_groupstack.errors import GroupStackError
from torchrl_groupstack.learn import loop, train
from torchrl_groupstack.learn.actors._ray import held_to_loopback
from torchrl_groupstack.learn.run import trainee
from torchrl_groupstack.learn.run.files import results

BATCHES, BIAS = [], 0.003  # An action is a third of the bias.


class Marking(Recorder):
    def learn(self, batch, step):
        BATCHES.append(batch[:])
        self.policy.head.weight.data.zero_()
        self.policy.head.bias.data.fill_(BIAS * len(BATCHES))
        return {}


def launches():
    return {each for batch in BATCHES for each in (batch["agent_id"] >> 32).unique().tolist()}


def disasters(arena, cluster):
    """Each comes once the last one's successor has been learned from. Then it stops the run."""

    def kill_node(player):
        above = {process.pid for process in player.parents()}
        for node in list(cluster.worker_nodes):
            if node.all_processes["raylet"][0].process.pid in above:
                cluster.remove_node(node, allow_graceful=False)

    kills = [lambda player: player.kill(), lambda player: player.parent().kill(), kill_node, None]
    for seen, kill in enumerate(kills, 2):
        while len(launches()) < seen or len(arena.players()) != 2:
            yield False
        if kill:
            kill(arena.players()[0])
    yield True


def main(folder, cluster):
    arena = Arena(folder)
    team = {"size": 2, "grouped": True, "periods": [1]}
    python, *words = arena.command("probe", teams=[team], rates={"end": 0.1}, step_seconds=0.05)
    # A node finds this game only if it started with the folder on its PATH.
    (folder / "game").write_text(f'#!/bin/sh\nexec "{python}" "$@"\n')
    (folder / "game").chmod(0o755)
    bare = cluster.add_node()
    os.environ["PATH"] += f":{folder}"
    for _ in range(3):
        cluster.add_node()

    behavior = SMALL | {"trainer_type": "poca", "max_steps": 10**6, "summary_freq": 100}
    behavior["network_settings"] = {"hidden_units": 8, "deterministic": True}
    arguments = {"default_settings": behavior}, ["game", *words]
    flags = {"ray": cluster.address, "num_envs": 2, "seed": 0, "results_dir": folder}
    try:
        train(*arguments, **flags)
    except GroupStackError as error:
        (folder / "refusal.txt").write_text(f"{len(arena.ledgers())} players. {error}")
    cluster.remove_node(bare)
    script = disasters(arena, cluster)
    train(*arguments, on_summary=lambda _: next(script), time_limit=240, **flags)
    assert not ray.is_initialized()
    arena.assert_empty(patience=30)  # while the cluster still runs
    torch.save([batch.to_dict() for batch in BATCHES], folder / "batches.pt")


if __name__ == "__main__":
    with (
        held_to_loopback(),
        patch.object(trainee, "make_learner", Marking),
        patch.object(results, "export", lambda checkpoint, path, **_: path.write_bytes(b"")),
        patch.object(loop, "draw_curves"),
    ):
        head = {"num_cpus": 0, "include_dashboard": False}
        cluster = Cluster(initialize_head=True, head_node_args=head, enable_token_auth=False)
        try:
            main(Path(sys.argv[1]), cluster)
        finally:
            cluster.shutdown()
