"""The two ways to learn from one file: ours, and that of Unity's trainer.

Ours begins with small, frequent updates, and slows towards the file's own as the run goes on.
Every rule reads the step count and never the clock, so a seed reproduces a run.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torchrl_groupstack.learn.config.settings import BehaviorSettings, SACSettings

FIRST_UPDATE, GROWS_FROM = 512, 16_384  # in rows, and in steps
SHORTEST = 16  # rows of the mean trajectory that an update may cut
SHARED_FROM = 4  # A batch is shared out among updates that have this many times their rows.
STEPS, MOST_EPOCHS = 24, 12  # of an update
CRITIC_RATE, MOST_RATE, MOST_GAIN = 1e-3, 3e-3, 10
FULL_SPREAD = 0.05  # Advantages that are this share of the returns may have MOST_GAIN.
MOST_BOOST, BOOSTED_UPDATES = 4, 32_000  # SAC's
_FLOORS = {"learning_rate": 1e-10, "beta": 1e-5, "epsilon": 0.1}  # where linear schedules end


class SoftPace(NamedTuple):
    steps_per_update: float
    tau: float
    gain: float  # on the file's learning rate
    alpha_gain: float  # the same, for the entropy coefficients


@dataclass(frozen=True)
class Recipe:
    """What a learner does beyond the file. The defaults are Unity's algorithm.

    Attributes:
        paces: Whether the step count sets the size of PPO's updates, and SAC's pace.
        kl: How far an update should move the policy. It steers the learning rate.
        joint_ratio: Whether the whole action has one ratio, or each dimension and branch its own.
        reweighs: Whether rows are weighed by how likely the present policy is to act as they did.
        refresh: After how many epochs the advantages are worked out again.
        most_lambda: A cap on `lambd`.
        branch_bonus: A bonus beside `beta` for the entropy of branches, which fades as updates
            grow. Without it a policy settles on choices that only a small sample's noise favours.
        critic_norms: Whether a critic standardises its sensors and has layer norms.
        scales_values: Whether a critic learns in units of its targets, at a rate of its own.
    """

    paces: bool = False
    kl: float | None = None
    joint_ratio: bool = False
    reweighs: bool = False
    refresh: int | None = None
    most_lambda: float = 1.0
    branch_bonus: float = 0.0
    critic_norms: bool = False
    scales_values: bool = False

    def update_size(self, most: int, step: int) -> int:
        """Give the rows that an update waits for."""
        return min(most, int(FIRST_UPDATE * growth(step))) if self.paces else most

    def updates_in(self, rows: int, step: int) -> int:
        """Give how many updates to make of a batch, which thousands of agents make very large."""
        return max(int(rows / (SHARED_FROM * FIRST_UPDATE * growth(step))), 1) if self.paces else 1

    def shortest(self, settings: BehaviorSettings) -> int | None:
        """Give how short an update may cut trajectories, or None if they wait for their end."""
        memory = settings.network_settings.memory
        return max(SHORTEST, memory.sequence_length if memory else 0) if self.paces else None

    def passes(self, settings: BehaviorSettings, rows: int, sequences: int) -> tuple[int, int]:
        """Give an update's epochs, and the sequences in a minibatch."""
        options, memory = settings.hyperparameters, settings.network_settings.memory
        if not self.paces:
            size = options.batch_size // (memory.sequence_length if memory else 1)
            return options.num_epoch, min(size, sequences)
        epochs = min(round(MOST_EPOCHS * FIRST_UPDATE / rows), MOST_EPOCHS)
        epochs = max(epochs, options.num_epoch)
        return epochs, max(sequences // math.ceil(STEPS / epochs), 1)

    def soft_pace(self, options: SACSettings, step: int) -> SoftPace:
        """Give SAC's settings, which start several times as fast as the file's and fade to them."""
        fading = math.sqrt(BOOSTED_UPDATES * options.steps_per_update / max(step, 1))
        boost = min(max(fading, 1), MOST_BOOST) if self.paces else 1
        period = options.steps_per_update
        return SoftPace(
            steps_per_update=min(max(period / boost, 2), period),
            tau=min(options.tau * boost, 1),
            gain=min(boost, gain_towards(CRITIC_RATE, options.learning_rate)),
            alpha_gain=boost**2,  # or a high init_entcoef would hold the policy back for long
        )


RECIPES = {
    "unity": Recipe(),
    "groupstack": Recipe(
        paces=True,
        kl=0.04,
        joint_ratio=True,
        reweighs=True,
        refresh=3,
        most_lambda=0.95,
        branch_bonus=0.03,
        critic_norms=True,
        scales_values=True,
    ),
}


def scheduled(settings: BehaviorSettings, name: str, step: int) -> float:
    """Give the file's `learning_rate`, `beta` or `epsilon`, as its schedule has it at this step."""
    start = getattr(settings.hyperparameters, name)
    if getattr(settings.hyperparameters, f"{name}_schedule") == "constant":
        return start
    return start + (_FLOORS[name] - start) * min(step / max(settings.max_steps, 1), 1)


def growth(step: int) -> float:
    """Give how many times the first update's rows one has by now, unless the file has fewer."""
    return math.sqrt(max(step / GROWS_FROM, 1))


def gain_towards(wanted: float, rate: float) -> float:
    """Give the factor that raises the file's rate towards `wanted`. A tiny rate stays tiny."""
    return min(max(wanted / rate, 1), MOST_GAIN) if rate else 1


def most_gain(rate: float, spread: float, mean_return: float) -> float:
    """Give the highest factor on the file's rate, for advantages of this standard deviation.

    Once a task is solved they are tiny beside the returns, and mostly noise. Standardising hides
    that, and steps of the full KL would walk the policy off its solution. While the returns are
    not above 0, such a walk is how a policy finds its first reward.
    """
    most = gain_towards(MOST_RATE, rate)
    if mean_return <= 0:
        return most
    return min(max(MOST_GAIN * spread / mean_return / FULL_SPREAD, 1), most)


def steered(gain: float, kl: float, wanted: float) -> float:
    """Give the next factor on the file's rate. A step's KL grows with the square of its length."""
    change = min(max(math.sqrt(wanted / max(kl, 1e-12)), 0.5), 1.25)
    return max(gain * change, MOST_GAIN**-1.5)


def describe(settings: BehaviorSettings) -> str:
    """Say which settings the recipe chooses for itself."""
    recipe, options = RECIPES[settings.recipe], settings.hyperparameters
    rate = options.learning_rate
    if not recipe.paces:
        return "recipe unity takes every setting from the file."
    if settings.trainer_type == "sac":
        pace, end = recipe.soft_pace(options, 0), BOOSTED_UPDATES * options.steps_per_update
        chosen = (
            f"steps_per_update {pace.steps_per_update:g}, learning_rate {rate * pace.gain:.2g} and "
            f"tau {pace.tau:g}, which fade to the file's by step {end:,.0f}"
        )
    else:
        first, last = (recipe.update_size(options.buffer_size, n) for n in (0, settings.max_steps))
        epochs, size = recipe.passes(settings, first, first)
        most = rate * gain_towards(MOST_RATE, rate)
        chosen = (
            f"buffer_size {first:,} with batch_size {size} and num_epoch {epochs} at step 0, "
            f"growing to {last:,}; lambd {min(options.lambd, recipe.most_lambda):g}; a "
            f"learning_rate up to {most:.2g} for a KL of {recipe.kl}, and "
            f"{rate * gain_towards(CRITIC_RATE, rate):.2g} for a normalised critic; a fading "
            f"{recipe.branch_bonus} more beta for branches; and to cut trajectories at each update"
        )
    return f"recipe {settings.recipe} chooses {chosen}. `recipe: unity` keeps the file's."
