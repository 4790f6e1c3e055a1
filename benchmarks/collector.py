"""Measure `DecisionCollector`, on stand-in players in processes of their own.

Run: python benchmarks/collector.py [cost] [crowd] [players] [memory] [--peer PYTHON]

cost     CPU time for each decision, beside `mlagents-learn` (peer.py says how to install it).
crowd    CPU time for a message with one decision, among 10 agents and among 10,000.
players  Steps per second of four players that take 0 to 40 ms, against four times one player.
memory   The process's peak memory over a million respawns.
"""

import argparse
import resource
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack

import numpy as np
import torch

from torchrl_groupstack import DecisionCollector
from torchrl_groupstack.standin import Behavior, Body, Probe, Scene, Sensor, Team, write_build
from torchrl_groupstack.training.networks.backbone import Backbone
from torchrl_groupstack.training.networks.policy import Policy
from torchrl_groupstack.training.specs import AgentSpec

NETWORK = {"normalize": True, "hidden_units": 128, "num_layers": 2}
SOCCER = Team(
    "Soccer?team=0", sensors=(Sensor((264,)), Sensor((72,))), continuous=0, branches=(3,) * 3
)
SIZES = {"12 x 8": ("ball", "3DBall"), "32 x 336": (Probe([SOCCER], 32, max_step=3000), "Soccer")}


class Idlers(Scene):
    """Every agent decides once, and from then on one at a time."""

    def bodies(self):
        return [Body(Behavior("Idler?team=0", (Sensor((8,)),), continuous=2), period=0)]

    def observe(self, behavior, bodies):
        return [np.ones((len(bodies), 8))]

    def update(self):
        tick = self.academy.tick
        self.academy.request(self.academy.everyone if tick < 3 else tick * 7 % self.areas)


class Mayflies(Idlers):
    """Every agent gets a new id after each decision."""

    def update(self):
        self.academy.disable(self.academy.everyone)
        self.academy.enable(self.academy.everyone)
        self.academy.request(self.academy.everyone)


def network(behavior, team, specs):
    return Policy(AgentSpec.from_specs(specs), **NETWORK).act


def our_cost(build, decisions):
    """As `mlagents-learn` does while it collects, this also runs a critic and its normaliser."""
    with DecisionCollector(build, network, decisions_per_batch=2000) as collector:
        behavior, _ = next(collector)
        critic = Backbone(AgentSpec.from_specs(collector.specs[behavior]), **NETWORK)
        start, count = time.process_time(), 0
        while count < decisions:
            _, batch = next(collector)
            critic.update_normalization(batch)
            with torch.no_grad():
                critic(batch)
            count += len(batch)
        return (time.process_time() - start) / count


def peer_cost(python, build, behavior, decisions, folder):
    """It never learns here. A short run is subtracted, to leave out its set-up and its export."""
    from peer import run_peer

    def run(steps):
        settings = {
            "trainer_type": "ppo",
            "hyperparameters": {"buffer_size": 10 * decisions},
            "network_settings": NETWORK,
            "max_steps": steps,
            "time_horizon": 64,
        }
        return run_peer(
            python, {"behaviors": {behavior: settings}}, build, tempfile.mkdtemp(dir=folder)
        )

    short, long = run(1), run(decisions)
    return (long.cpu_seconds - short.cpu_seconds) / (long.steps - short.steps)


def cost(folder, options):
    print("| agents x floats | ours, us | `mlagents-learn`, us | ratio in each round |")
    print("|---|---|---|---|")
    for size, (scene, behavior) in SIZES.items():
        build, ours, theirs = write_build(scene, folder), [], []
        for _ in range(options.rounds):
            ours.append(our_cost(build, options.decisions) * 1e6)
            if options.peer:
                theirs.append(
                    peer_cost(options.peer, build, behavior, options.decisions, folder) * 1e6
                )
        ratios = ", ".join(f"{slow / fast:.1f}" for slow, fast in zip(theirs, ours, strict=False))
        peer = f"{statistics.median(theirs):.0f}" if theirs else "needs --peer"
        print(f"| {size} | {statistics.median(ours):.0f} | {peer} | {ratios} |", flush=True)


def crowd(folder, options):
    with ExitStack() as stack:
        collectors, spent = {}, {10: [], 10_000: []}
        for agents in spent:
            build = write_build(Idlers(agents), folder, name=f"idlers{agents}")
            collector = DecisionCollector(build, network, decisions_per_batch=64)
            collectors[agents] = stack.enter_context(collector)
            for _ in range(10):
                collector.step()
        for _ in range(10):
            for agents, collector in collectors.items():
                start = time.process_time()
                for _ in range(300):
                    collector.step()
                spent[agents].append((time.process_time() - start) / 300)
    for agents, times in spent.items():
        print(f"One decision among {agents:,} agents: {statistics.fmean(times) * 1e6:.0f} us")


def players(folder, options):
    """The stand-in sleeps through each step, as if the game had a core of its own."""
    build, rates = write_build(Probe(areas=12), folder, step_seconds=(0, 0.04)), {}
    for count in (1, 4):
        with DecisionCollector(build, network, decisions_per_batch=240, players=count) as collector:
            started = set()
            while len(started) < 12 * count:
                started.update(next(collector)[1]["agent_id"].flatten().tolist())
            start, steps = time.perf_counter(), 0
            while (seconds := time.perf_counter() - start) < 20:
                steps += len(next(collector)[1]) / 12
        rates[count] = steps / seconds
    print(
        f"One player: {rates[1]:.0f} steps/s. Four: {rates[4]:.0f}, which is "
        f"{rates[4] / 4 / rates[1]:.0%} of four times that, and {rates[4] / 200:.0%} of the 200 "
        "that their sleeping alone allows."
    )


def memory(folder, options):
    build, seen = write_build(Mayflies(1000), folder), 0
    with DecisionCollector(build, network, decisions_per_batch=10_000) as collector:
        for respawns in (100_000, 500_000, 1_000_000):
            while seen < respawns:
                seen += int(next(collector)[1]["next", "terminated"].sum())
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            mebibytes = peak / (1 << 20 if sys.platform == "darwin" else 1 << 10)
            print(f"Peak memory after {seen:,} respawns: {mebibytes:.1f} MiB", flush=True)


def main():
    # Memory comes first, since a process has only one peak.
    measures = {measure.__name__: measure for measure in (memory, cost, crowd, players)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("measures", nargs="*", metavar="measure", help="by default, all")
    parser.add_argument("--peer", help="the Python of an environment that has mlagents")
    parser.add_argument("--decisions", type=int, default=20_000, help="in each round of cost")
    parser.add_argument("--rounds", type=int, default=3, help="of cost")
    options = parser.parse_args()
    if unknown := set(options.measures) - measures.keys():
        parser.error(f"{min(unknown)} is not one of {', '.join(measures)}")
    torch.set_num_threads(1)
    for name, measure in measures.items():
        if name in (options.measures or measures):
            with tempfile.TemporaryDirectory() as folder:
                measure(folder, options)


if __name__ == "__main__":
    main()
