"""The learner for `trainer_type: sac`."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import ReplayBuffer, TensorStorage

from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.learn.config.settings import BehaviorSettings
from torchrl_groupstack.learn.learners.rewards import descend, make_cloning, make_signals
from torchrl_groupstack.training.networks.policy import Policy
from torchrl_groupstack.training.networks.sequences import cut_into_sequences
from torchrl_groupstack.training.objectives.sac import HybridSACLoss

_LEAST_RATE = 1e-10


class Replay:
    """TorchRL's replay buffer, holding sequences of `length` rows whose padding is not `real`."""

    def __init__(self, rows: int, length: int) -> None:
        self.length, self.capacity = length, max(rows // length, 1)
        self.buffer = ReplayBuffer()  # Empty, until the first rows show what to make room for.
        self._oldest = 0

    def add(self, rows: TensorDictBase, done: torch.Tensor) -> None:
        index, real = cut_into_sequences(done, self.length)
        steps = torch.arange(self.length, device=index.device)
        same = steps.clamp(max=index.shape[1] - 1)
        self._extend(rows[index[:, same]].set("real", real[:, same] & (steps == same)))

    def sample(self, rows: int) -> TensorDictBase:
        drawn = self.buffer.sample(max(rows // self.length, 1))
        return drawn if self.length == 1 else drawn[:, : int(drawn["real"].sum(1).max())]

    def state_dict(self) -> dict[str, Any]:
        """Give what is held, oldest first. TorchRL's own would also save the unfilled room."""
        held = len(self.buffer)
        rows = self.buffer[torch.arange(held).roll(-self._oldest)].to_dict() if held else {}
        return {"length": self.length, "rows": rows}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["length"] != self.length:
            raise ValueError(f"its sequence_length is {state['length']}, not {self.length}")
        if state["rows"]:
            self._extend(TensorDict(state["rows"], state["rows"]["real"].shape))

    def _extend(self, sequences: TensorDictBase) -> None:
        if not len(self.buffer):  # A LazyTensorStorage would do this too, but tell the console.
            self.buffer = ReplayBuffer(storage=TensorStorage(self._room_for(sequences)))
            self.buffer.empty()
        self._oldest = int(self.buffer.extend(sequences[-self.capacity :].cpu())[-1]) + 1

    def _room_for(self, sequences: TensorDictBase) -> TensorDictBase:
        try:
            return sequences.apply(
                lambda rows: torch.empty(self.capacity, *rows.shape[1:], dtype=rows.dtype),
                batch_size=[self.capacity, self.length],
                device="cpu",
            )
        except RuntimeError as error:
            size = sum(rows[0].nbytes for rows in sequences.values(True, True)) * self.capacity
            raise LayoutError(
                f"The replay buffer needs {size / 2**30:,.0f} GiB, which this machine cannot set "
                "aside. Lower buffer_size."
            ) from error


class SACLearner:
    """Keeps every decision, and takes one gradient step for each `steps_per_update` of them."""

    decisions_per_update = 64

    def __init__(self, policy: Policy, settings: BehaviorSettings, device: torch.device) -> None:
        self.policy, self.settings, self.device = policy, settings, device
        options = self.options = settings.hyperparameters
        self.extrinsic = settings.reward_signals.extrinsic
        self.signals = make_signals(settings, policy.spec, device)
        self.cloning = make_cloning(settings, policy)
        gammas = [signal.gamma for signal in settings.reward_signals.given().values()]
        self.loss = HybridSACLoss(policy, gammas, options.init_entcoef, options.tau).to(device)
        weights = [weight for weight in self.loss.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.Adam(weights, fused=True)
        memory = settings.network_settings.memory
        self.replay = Replay(options.buffer_size, memory.sequence_length if memory else 1)

    def parts(self) -> dict[str, Any]:
        parts = {"soft_critic": self.loss.critic, "sac_optimizer": self.optimizer}
        for helper in filter(None, [*self.signals.values(), self.cloning]):
            parts |= helper.parts()
        return parts | ({"replay": self.replay} if self.options.save_replay_buffer else {})

    def learn(self, batch: TensorDictBase, step: int) -> dict[str, float]:
        options, replay = self.options, self.replay
        self.policy.update_normalization(batch)
        seen = [*self.policy.spec.sensors, "action_mask"]
        later = [("next", key) for key in (*seen, "reward", "terminated")]
        replay.add(
            batch.select(*seen, "action", "memory", *later, strict=False), batch["next", "done"]
        )

        found: dict[str, list[float]] = defaultdict(list)
        episodes = (batch["next", "terminated"] | batch["next", "interrupted"]).sum()
        for name, signal in self.signals.items():
            earned = signal.reward(batch).sum()
            if episodes:
                found[f"Policy/{name.capitalize()} Reward"].append(float(earned / episodes))

        def due(period: float) -> range:
            """The updates that this batch has earned. None are owed for a buffer that is short."""
            if len(replay.buffer) < min(options.batch_size // replay.length, replay.capacity):
                return range(0)
            counts = (step - len(batch), step)
            return range(*(int(max(n - options.buffer_init_steps, 0) / period) for n in counts))

        results = [self._improve(step) for _ in due(options.steps_per_update)]
        for _ in due(options.reward_signal_steps_per_update) if self.signals else ():
            rows = self._sample()
            rows = rows[rows["real"]]
            results += [signal.update(rows) for signal in self.signals.values()]
        for result in results:
            for tag, value in result.items():
                found[tag].append(value)
        return {tag: sum(values) / len(values) for tag, values in found.items()}

    def _sample(self) -> TensorDictBase:
        rows = self.replay.sample(self.options.batch_size)
        return rows if self.device.type == "cpu" else rows.to(self.device)

    def _improve(self, step: int) -> dict[str, float]:
        rows = self._sample()
        after = rows["next"]
        # Signals learn, so a row is scored when it is drawn.
        rewards = [signal.score(rows) for signal in self.signals.values()]
        ends = [after["terminated"] & signal.stops_at_endings for signal in self.signals.values()]
        if self.extrinsic:
            rewards.insert(0, after["reward"] * self.extrinsic.strength)
            ends.insert(0, after["terminated"])
        after["reward"], after["terminated"] = torch.cat(rewards, -1), torch.cat(ends, -1)

        rate = self.options.learning_rate
        if self.options.learning_rate_schedule == "linear":
            rate += (_LEAST_RATE - rate) * min(step / max(self.settings.max_steps, 1), 1)
        out = self.loss(rows)
        descend(self.optimizer, out["loss"], rate)
        self.loss.update_targets()

        found = {
            f"Losses/{key.capitalize()} Loss": out[key].item() for key in ("policy", "q1", "q2")
        }
        found |= {"Policy/Learning Rate": rate, "Policy/Entropy": out["entropy"].sum().item()}
        alphas = out["alpha"].tolist()
        if self.policy.spec.continuous:
            found["Policy/Continuous Entropy Coeff"] = alphas.pop(0)
        if alphas:
            found["Policy/Discrete Entropy Coeff"] = sum(alphas) / len(alphas)
        return found | (self.cloning.update(step) if self.cloning else {})
