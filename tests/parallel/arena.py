"""Stand-in players whose ledgers and logs go to one folder, and an audit against those ledgers."""

import json
import sys
import time
from collections import Counter
from contextlib import suppress

import psutil
import torch

from torchrl_groupstack import parallel_unity
from torchrl_groupstack.standin import Ledger

SERIAL = 2  # Its place in a probe's observation.


class Arena:
    def __init__(self, folder):
        self.folder = folder

    def command(self, scene="solo", **options):
        options = {"ledger": str(self.folder / "ledger-{pid}.jsonl"), **options}
        module = [sys.executable, "-m", "torchrl_groupstack.standin"]
        return [*module, scene, "--options", json.dumps(options)]

    def by_launch(self, *commands):
        """A command that runs each of these in turn, and then stays with the last."""
        script = (
            "import json, os, subprocess, sys\n"
            "count, commands = sys.argv[1], json.loads(sys.argv[2])\n"
            "with open(count, 'a') as file: turn = file.tell(); file.write('.')\n"
            "command = commands[min(turn, len(commands) - 1)]\n"
            "if os.name == 'nt': sys.exit(subprocess.call(command + sys.argv[3:]))\n"
            "os.execv(command[0], command + sys.argv[3:])"
        )
        return [sys.executable, "-Sc", script, str(self.folder / "count"), json.dumps(commands)]

    def ledgers(self):
        """Each player's ledger by its seed. Of two with one seed, the later player's."""
        paths = sorted(self.folder.glob("ledger-*"), key=lambda path: path.stat().st_mtime_ns)
        return {each.settings[0].value: each for each in map(Ledger.load, paths) if each.settings}

    def players(self):
        """The players of this arena that have sent a message, and still run."""
        found = []
        for path in sorted(self.folder.glob("ledger-*")):
            with suppress(psutil.Error):
                process = psutil.Process(int(path.stem.partition("-")[2]))
                if str(self.folder) in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def assert_empty(self, patience=0):
        deadline = time.monotonic() + patience
        while self.players() and time.monotonic() < deadline:
            time.sleep(0.05)
        assert self.players() == []

    def audit(self, data, seed=0):
        """Check each transition of a probe's one group against the ledger of its own player.

        Give, for each launch, the number of true transitions and of those that a crash cut off.
        """
        books = {
            launch - seed: {row.serial: row for row in ledger.transitions}
            for launch, ledger in self.ledgers().items()
        }
        true, cut = Counter(), Counter()
        data = data.reshape(-1)
        now, after = data["agents"], data["next", "agents"]
        asked = now["mask"]
        assert torch.equal(now["agent_id"][asked], after["agent_id"][asked])
        root = data["next", "truncated"].expand(asked.shape)
        columns = (
            now["agent_id"][..., 0],
            now["observation"][..., SERIAL],
            now["action"],
            after["observation"][..., SERIAL],
            after["reward"][..., 0],
            after["seat_state"][..., 0] == 2,
            after["seat_state"][..., 0] > 2,
            root,
        )
        for agent, serial, action, next_serial, *outcome, area_cut in zip(
            *(column[asked].tolist() for column in columns), strict=True
        ):
            launch = agent >> 32
            if next_serial == serial:
                assert (*outcome, area_cut) == (0, False, True, True)
                cut[launch] += 1
                continue
            row = books[launch][serial]
            assert (row.agent_id, row.next_serial) == (agent & 0xFFFFFFFF, next_serial)
            assert torch.allclose(torch.tensor(row.continuous), torch.tensor(action))
            assert outcome == [row.reward, row.done and not row.interrupted, row.interrupted]
            true[launch] += 1
        return true, cut


def lockstep(source, n=2, **options):
    """With no warm-up, the players' ledgers hold only what the test played."""
    return parallel_unity(source, n, **{"warmup_steps": 0, **options})


def launch(worker, restart=0):
    return restart << 16 | worker
