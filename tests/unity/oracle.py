"""Rebuild transitions from a collector's output with plain loops, and hold them to an oracle."""

from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from torchrl.collectors import Collector

from torchrl_groupstack.unity import parse_name

# Places in the stamp that begins each probe's observation.
BODY, EPISODE, SERIAL, AREA = range(4)


@dataclass
class Rebuilt:
    behavior: tuple
    agent_id: int
    group_id: int
    serial: int
    action: tuple
    reward: float = 0.0
    group_reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    area_ended: bool = False
    next_serial: int = 0
    ended_by_message: int = 0

    @property
    def cut_short(self):
        """Its area ended before Unity said what came of the action."""
        return self.next_serial == self.serial


def collect(env, unity, steps):
    """Collect with random legal actions. `message` is the last message before each step."""

    def policy(tensordict):
        tensordict["message"] = torch.full(tensordict.shape, unity.game.position)
        return env.rand_action(tensordict)

    frames = steps * env.batch_size[0]
    collector = Collector(env, policy, frames_per_batch=frames, total_frames=frames)
    data = next(iter(collector))
    last = torch.full((*env.batch_size, 1), unity.game.position)
    data["next", "message"] = torch.cat([data["message"][:, 1:], last], dim=1)
    collector.shutdown()
    return data


def seat_histories(data, group_map):
    """Give each seat's name, with its entries and those of `next` as lists over time."""
    for group, seats in group_map.items():
        now, then = (
            {key: value.numpy() for key, value in side[group].flatten_keys().items()}
            for side in (data, data["next"])
        )
        for area, (row, seat) in product(range(len(data)), enumerate(seats)):
            a, b = ({k: v[area, :, row] for k, v in side.items()} for side in (now, then))
            for side in (a, b):
                side.update({k: v[:, 0] for k, v in side.items() if v.shape[1:] == (1,)})
            b["area_done"] = data["next", "done"][area, :, 0].numpy()
            b["message"] = data["next", "message"][area].numpy()
            yield seat, a, b


def rebuild(data, group_map):
    """Give the finished transitions by their serial, and the serials that are still open."""
    finished, unfinished = {}, set()
    for seat, now, then in seat_histories(data, group_map):
        actions = [now[key] for key in sorted(now) if key.partition(".")[0] == "action"]
        open_ = None
        for t, acts in enumerate(now["mask"]):
            if acts:
                assert open_ is None, f"{seat} acts again with no outcome for {open_}"
                ids = int(now["agent_id"][t]), int(now["group_id"][t])
                action = tuple(x for part in actions for x in np.ravel(part[t]).tolist())
                serial = int(now["observation"][t, SERIAL])
                assert serial not in finished
                open_ = Rebuilt(parse_name(seat)[:2], *ids, serial, action)
            if open_ is None:
                continue
            assert then["agent_id"][t] == open_.agent_id
            open_.reward += then["info.individual_reward"][t]
            open_.group_reward += then["info.group_reward"][t]
            if then["mask"][t] or then["done"][t]:
                open_.terminated, open_.truncated = then["terminated"][t], then["truncated"][t]
                open_.area_ended, open_.ended_by_message = then["area_done"][t], then["message"][t]
                open_.next_serial = int(then["observation"][t, SERIAL])
                finished[open_.serial], open_ = open_, None
            assert open_ is None or not then["area_done"][t], f"{open_} outlives its episode"
        unfinished |= {open_.serial} if open_ else set()
    return finished, unfinished


def check_transitions(finished, unfinished, truth):
    """None invented, none changed, and none lost but those that an area's end cut short."""
    truth = {transition.serial: transition for transition in truth}
    assert not unfinished & truth.keys(), "Unity closed a decision that is still open"
    assert truth.keys() <= finished.keys(), "transitions were lost"
    for serial, ours in finished.items():
        if ours.cut_short:
            assert (ours.area_ended, ours.truncated, ours.terminated) == (True, True, False)
            assert ours.reward == ours.group_reward == 0
            continue
        true = truth[serial]
        assert ours.behavior == parse_name(true.behavior)[:2]
        assert (ours.agent_id, ours.next_serial) == (true.agent_id, true.next_serial)
        assert (ours.reward, ours.group_reward) == (true.reward, true.group_reward)
        assert ours.group_id == true.group_id
        assert ours.terminated == (true.done and not true.interrupted)
        assert ours.truncated == (true.interrupted if true.done else ours.area_ended)


def check_seats(data, group_map):
    """What a seat shows between its decisions, and after its end."""
    for _, now, then in seat_histories(data, group_map):
        parts = ("individual_reward", "group_reward", "posthumous_reward")
        assert (then["reward"] == sum(then[f"info.{part}"] for part in parts)).all()
        assert (then["done"] == then["terminated"] ^ then["truncated"]).all()
        assert not (then["mask"] & (then["done"] | then["area_done"])).any()
        assert not then["info.posthumous_reward"][~then["terminated"]].any()
        assert not now["done"][1:][then["area_done"][:-1]].any()
        gone = now["done"]
        assert not then["observation"][gone].any()
        assert not then["info.individual_reward"][gone].any()
        assert (then["terminated"][gone] == now["terminated"][gone]).all()
        assert then["done"][gone].all()
        unasked = ~then["mask"] & ~then["done"]
        assert (then["observation"][unasked] == now["observation"][unasked]).all()
        assert not then["reward"][unasked].any()


def check_areas(data, group_map):
    """An area ends when its last seat does, or when one that ended decides again: only then."""

    def seats(side, key):
        return torch.cat([side[group, key].flatten(2) for group in group_map], dim=2).numpy()

    after = data["next"]
    done = seats(after, "done")
    area_done, terminated = after["done"][..., 0].numpy(), after["terminated"][..., 0].numpy()
    shown = torch.cat([after[g, "observation"][..., SERIAL] for g in group_map], dim=2).numpy()
    playing = (shown > 0) & ~done
    assert not playing[area_done].any()
    assert playing[done.any(2) & ~area_done].any(-1).all(), "an area outlived its last seat"
    dead = seats(after, "terminated")
    dies_now = (dead & ~seats(data, "terminated")).any(2)
    assert terminated[area_done & dies_now].all()
    assert not terminated[~(area_done & dead.any(2))].any()
    # With no death in its last step, only a dead agent's return can have ended it, by a cut.
    assert not terminated[~dies_now & ~(seats(after, "seat_state") == 4).any(2)].any()
    assert (after["truncated"][..., 0].numpy() == area_done & ~terminated).all()
    # A seat that the area's end cut short goes on from the observation that it was left with.
    resumed = torch.cat([data[g, "observation"][..., SERIAL] for g in group_map], dim=2).numpy()
    cut = (done & (shown > 0))[:, :-1] & (shown[:, :-1] == resumed[:, 1:])
    cut &= area_done[:, :-1, None]
    returned = done[:, :-1] & ~cut & seats(data, "mask")[:, 1:]
    assert returned[cut.any(2)].any(-1).all(), "an area was cut short for no reason"


def check_against_ledger(data, group_map, ledger, since):
    """Hold a collector's output to the ledger, from the message `since` on."""
    finished, unfinished = rebuild(data, group_map)
    truth = [transition for transition in ledger.transitions if transition.message >= since]
    check_transitions(finished, unfinished, truth)
    check_seats(data, group_map)
    check_areas(data, group_map)
    decisions = {d.serial: d for d in ledger.decisions if d.message >= since}
    assert decisions.keys() == finished.keys() | unfinished
    for serial, ours in finished.items():
        assert ours.action == decisions[serial].continuous + decisions[serial].discrete
    for true in truth:
        ours = finished[true.serial]
        assert ours.cut_short == (true.next_message > ours.ended_by_message)
    return finished


def posthumous_pay(data, group_map, ledger):
    """Give, for each terminated agent, what it was paid and what the ledger says it is due.

    It is due its group's payments from its end up to the last report of a team-mate before its
    area's episode ended. Scenes must pay before they end anyone within a tick.
    """
    deaths = {episode.serial: episode for episode in ledger.episodes}
    results = []
    for _, now, then in seat_histories(data, group_map):
        for t in np.flatnonzero(then["terminated"] & ~now["terminated"]):
            death = deaths[int(then["observation"][t, SERIAL])]
            ends = t + np.flatnonzero(then["area_done"][t:-1])
            if death.group_id and ends.size:
                paid = then["info.posthumous_reward"][t : ends[0] + 1].sum()
                results.append((paid, _due(ledger, death, then["message"][ends[0]])))
    return results


def _due(ledger, death, last_message):
    ours = [t for t in ledger.transitions if t.group_id == death.group_id]
    closed = {t.serial for t in ours}
    asked = [d for d in ledger.decisions if d.group_id == death.group_id]
    spans = [(t.message, t.next_message, t.done) for t in ours]
    spans += [(d.message, np.inf, False) for d in asked if d.serial not in closed]
    reports = {t.next_message for t in ours} | {d.message for d in asked}
    heard = death.message
    for message in sorted(m for m in reports if death.message <= m <= last_message):
        heard = message
        # The group's episode is over once every decision of its members has led to an ending.
        if not any(a < message < b or (a < message == b and not done) for a, b, done in spans):
            break
    return sum(
        payment.amount
        for payment in ledger.payments
        if payment.group_id == death.group_id and death.message < payment.message <= heard
    )


def with_flags(data, group_map):
    """Give the seats the flags that `seat_state` stands for."""
    for side, group in product((data, data["next"]), group_map):
        state = side[group, "seat_state"]
        side[group].update({"done": state > 1, "terminated": state == 2, "truncated": state > 2})
    return data
