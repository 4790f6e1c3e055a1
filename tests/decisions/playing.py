"""Playing a collector to the end of a script, and reading its batches back as plain rows."""

from collections import defaultdict
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import torch

from tests.decisions.oracle import SERIAL
from tests.unity.canned import Canned
from torchrl_groupstack import DecisionCollector


def play(collector, steps):
    """Give all the batches of this many rounds, and close the collector."""
    with collector:
        batches = [batch for _ in range(steps) for batch in collector.step()]
    return batches + collector.flush()


def scripted(*messages, policy=None, continuous=1, branches=(), size=1000, **options):
    unity = Canned(messages, continuous, branches)
    return DecisionCollector(unity, policy, decisions_per_batch=size, **options), unity


def column(batch, *key):
    return batch[key].flatten().tolist()


def pairs(batch):
    return list(
        zip(column(batch, "observation"), column(batch, "next", "observation"), strict=True)
    )


def action_values(action):
    """Continuous values and then choices, along the last dimension."""
    return [action] if torch.is_tensor(action) else [action["continuous"], action["discrete"]]


def as_rows(batches):
    """Every row of these batches, each of which must be well formed."""
    rows = []
    for behavior, batch in batches:
        after, count = batch["next"], len(batch)
        action = [part.reshape(count, -1).float() for part in action_values(batch["action"])]
        flat = {
            "agent_id": batch["agent_id"],
            "group_id": batch["group_id"],
            "team": batch["team"],
            "is_init": batch["is_init"],
            "trajectory": batch["collector", "traj_ids"],
            "total": after["reward"],
            "reward": after["info", "individual_reward"],
            "group_reward": after["info", "group_reward"],
            **{flag: after[flag] for flag in ("terminated", "interrupted", "truncated", "done")},
        }
        columns = {name: values.view(count).tolist() for name, values in flat.items()}
        columns["action"] = torch.cat(action, 1).tolist()
        columns["seen"] = batch["observation"].tolist()
        columns["next_seen"] = after["observation"].tolist()
        mine = [
            SimpleNamespace(behavior=behavior, **dict(zip(columns, values, strict=True)))
            for values in zip(*columns.values(), strict=True)
        ]
        _check_runs(mine)
        rows += mine
    return rows


def _check_runs(rows):
    for row, following in pairwise([*rows, None]):
        goes_on = following is not None and following.trajectory == row.trajectory
        assert row.done == (not goes_on)
        assert row.truncated == (row.done and not row.terminated)
        assert not (goes_on and (row.terminated or row.interrupted))
        assert not goes_on or row.next_seen == following.seen
        assert row.total == np.float32(row.reward) + np.float32(row.group_reward)
    assert sum(row.done for row in rows) == len({row.trajectory for row in rows})


def check_trajectories(rows):
    """Over all batches, an id is one episode of one agent, from its start and with no gap."""
    episodes = defaultdict(list)
    for row in rows:
        episodes[row.trajectory].append(row)
    for episode in episodes.values():
        assert [row.is_init for row in episode] == [True] + [False] * (len(episode) - 1)
        for row, following in pairwise(episode):
            assert not (row.terminated)
            assert not (row.interrupted)
            assert (row.agent_id, row.next_seen) == (following.agent_id, following.seen)


def found_mates(batches):
    """In the form of `oracle.mates`. Padding must be zeros, and come last."""
    found = {}
    for _, batch in batches:
        now, after = batch["mates"], batch["next", "mates"]
        mask = now["mask"]
        assert now.batch_size == after.batch_size == mask.shape
        assert torch.equal(mask, after["mask"])
        assert torch.equal(now["reward"], after["reward"])
        assert (mask[:, 1:] <= mask[:, :-1]).all()
        for side in (now, after):
            assert not any(values[~mask].any() for values in side.values(True, True))
        parts = [side["observation"][..., SERIAL].long() for side in (now, after)]
        parts += [now["reward"][..., 0], after["done"][..., 0]]
        for serial, count, *listed in zip(
            batch["observation"][:, SERIAL].long().tolist(),
            mask.sum(1).tolist(),
            *(part.tolist() for part in parts),
            strict=True,
        ):
            found[serial] = sorted(list(zip(*listed, strict=True))[:count])
    return found
