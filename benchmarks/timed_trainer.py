"""Run a trainer's command, and have each of its processes add its CPU seconds to spent.jsonl."""

import sys
import time
from functools import wraps
from importlib import import_module
from pathlib import Path


def timed(function):
    @wraps(function)
    def run(*arguments):
        start = time.process_time()
        try:
            return function(*arguments)
        finally:
            with open("spent.jsonl", "a") as spent:
                print(time.process_time() - start, file=spent)

    return run


def mlagents():
    sys.path.append(str(Path(__file__).parents[1] / "scripts"))
    from loopback import hold_to_loopback
    from mlagents.trainers import learn, subprocess_env_manager
    from mlagents.trainers.trainer_controller import TrainerController

    hold_to_loopback()
    manager = subprocess_env_manager.SubprocessEnvManager
    spin = manager._step

    def sleep_then_step(self):
        # It waits for its worker in a busy loop, which would count the player's time against it.
        self._queue_steps()
        self.step_queue._reader.poll(60)
        return spin(self)

    stop_at, goes_on = float(sys.argv.pop(1)), TrainerController._not_done_training

    def until_the_stop(self):
        # A lower max_steps would also shorten the schedules.
        return goes_on(self) and all(each.get_step < stop_at for each in self.trainers.values())

    manager._step, TrainerController._not_done_training = sleep_then_step, until_the_stop
    subprocess_env_manager.worker = timed(subprocess_env_manager.worker)
    return learn.main


def groupstack():
    import_module("torchrl_groupstack.learn.loop")
    return import_module("torchrl_groupstack.learn.command").main


if __name__ == "__main__":
    main = {"mlagents": mlagents, "groupstack": groupstack}[sys.argv.pop(1)]()
    for late in ("onnx", "torch._dynamo"):  # Both trainers import these when they first need them.
        import_module(late)
    sys.exit(timed(main)())
