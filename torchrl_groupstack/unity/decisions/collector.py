"""`DecisionCollector`: the loop between the players, the policies and the batches."""

import logging
import warnings
import weakref
from bisect import insort
from collections import Counter, deque
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Composite
from torchrl.envs.utils import ExplorationType, set_exploration_type

from torchrl_groupstack.errors import DataError, OptionError, PlayerError
from torchrl_groupstack.unity.advice import MAY_WAIT, PATIENCE, Advice
from torchrl_groupstack.unity.agents import goal_sensors
from torchrl_groupstack.unity.decisions.acting import Module, PolicyRunner
from torchrl_groupstack.unity.decisions.rows import as_batch
from torchrl_groupstack.unity.decisions.team import Follower, TrajectoryIds, join_teams
from torchrl_groupstack.unity.game import ActionTuple, BehaviorSpec, Message
from torchrl_groupstack.unity.link.failures import PlayerSilentError
from torchrl_groupstack.unity.names import parse_name
from torchrl_groupstack.unity.parameters import Parameters
from torchrl_groupstack.unity.players.pool import PlayerPool
from torchrl_groupstack.unity.players.sources import Source
from torchrl_groupstack.unity.reader import PixelDtype, pixel_dtype_or_auto
from torchrl_groupstack.unity.statistics import Statistic, summarize

log = logging.getLogger("torchrl_groupstack")

_LAYOUT_OPTIONS = ("areas", "group_map", "spare_seats", "warmup_steps", "agent_flags", "max_steps")
_STATE_VERSION = 1
_MOST_ROUNDS_WITHOUT = 2000  # After that many, a `behavior` that never asked is taken for a slip.


class _NamedBatch(tuple):
    """A `(behavior, batch)` that says what to do when it is taken for the batch."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"The collector gives (behavior, batch), which has no {name!r}. For bare batches, as "
            f"TorchRL's trainers need, pass DecisionCollector(..., behavior={self[0]!r})."
        )


class DecisionCollector:
    """Plays a game, and follows each agent from one decision to its next.

    There are no areas, seats or warm-up, so behaviours and agents may come and go at any time.
    Iterating gives `(behavior, batch)` without end. A batch is flat: one row for each decision
    that has an outcome, with each agent's rows together and in order. `("next", "done")` is set
    on the last row of each such run. Any error while playing, Ctrl-C included, closes the players.

    Args:
        source: A build's path, a command as a list of words, or `None` for the editor; a stand-in
            `Scene`, a TorchRL env, or a function that makes either; or a ready mlagents-envs
            `BaseEnv`. An env is closed with the collector.
        policy: Called as `policy(behavior, team, specs)` when a team first asks for a decision.
            It returns a module, or any function, that takes a TensorDict of the agents that asked
            and writes `action` into it, or returns a dict with it. All that it writes reaches
            the batch, but the game's own entries are kept as the game sent them. What it writes
            as `("next", key)` comes back as `key` at that agent's next decision, as zeros at an
            episode's start. Add `key` to `specs` to have it in the very first call too.
            `None`, as the policy or as its result, gives random legal actions.
        decisions_per_batch: The least number of rows in a batch. A function of the behaviour
            is asked anew for each batch.
        behavior: Record this behaviour alone, and when iterated give bare batches, as TorchRL's
            trainers need.
        players: How many copies of the game to run. No build waits for another.
        mates: Whether batches have each row's team-mates, or a function of the behaviour.
        record: A function of `(behavior, team)`, asked before each call of the policy. Where it
            gives False, those decisions reach no batch.
        reset_when_done: Reset a player once all its agents' episodes have ended, for a game that
            waits for that.
        exploration_type: Set while a policy runs, as by TorchRL's collectors.
        pixel_dtype: `torch.uint8` keeps images as 0 to 255, in a quarter of the memory. `"auto"`
            does so only for those that the game is known to send as bytes, such as PNGs.
        device: Where the policy's input and the batches go.
        **options: Those of `make_unity_env` that launch a player, such as `seed`, `no_graphics`,
            `environment_parameters`, `package_version` and `max_restarts` (here 10).

    Attributes:
        specs: For each behaviour so far, one agent's sensors, action mask and action.
        sensor_shapes: Each behaviour's sensors, in Unity's order, with images as CHW.
        sensor_names: Their names, which may be empty.
        goal_sensors: The positions of the goal sensors among those.
        decisions: How many decisions each `(behavior, team)` has made, recorded or not.

    Examples:
        >>> from torchrl_groupstack.standin import make_scene
        >>> with DecisionCollector(make_scene("ball"), decisions_per_batch=60) as collector:
        ...     behavior, batch = next(collector)
        >>> behavior, batch["observation"].shape, int(batch["next", "done"].sum())
        ('3DBall', torch.Size([60, 8]), 12)
    """

    init_random_frames = 0  # TorchRL's trainers ask.

    def __init__(
        self,
        source: Source = None,
        policy: Callable[[str, int, Composite], Module | None] | None = None,
        *,
        decisions_per_batch: int | Callable[[str], int],
        behavior: str | None = None,
        players: int = 1,
        mates: bool | Callable[[str], bool] = False,
        record: Callable[[str, int], bool] | None = None,
        reset_when_done: bool = False,
        exploration_type: ExplorationType | str = ExplorationType.RANDOM,
        pixel_dtype: PixelDtype = torch.float32,
        device: torch.device | str | int | None = None,
        **options: Any,
    ) -> None:
        _check(policy, record, options)
        if not callable(decisions_per_batch):
            _checked_size(decisions_per_batch)
        self.specs: dict[str, Composite] = {}
        self.sensor_shapes: dict[str, list[tuple[int, ...]]] = {}
        self.sensor_names: dict[str, list[str]] = {}
        self.goal_sensors: dict[str, list[int]] = {}
        self.decisions: Counter[tuple[str, int]] = Counter()
        self.device = None if device is None else torch.device(device)
        self._policy, self._size, self._mates = policy, decisions_per_batch, mates
        self._record, self._reset_when_done = record, reset_when_done
        self._exploration = _exploration(exploration_type)
        self._pixel_dtype = pixel_dtype_or_auto(pixel_dtype)
        self._behavior, self._seed, self._rounds = behavior, options.get("seed"), 0
        self._weights: TensorDictBase | None = None
        self._teams: dict[str, Follower] = {}
        self._teams_of: dict[str, list[Follower]] = {}  # by behaviour
        self._due: dict[str, int] = {}  # the size of each behaviour's next batch
        self._trajectory_ids = TrajectoryIds()
        self._full: deque[tuple[str, TensorDict]] = deque()
        self._unanswered: list[int] = []  # This and the next two hold players' numbers.
        self._to_reset: set[int] = set()
        self._all_ended: set[int] = set()
        self._advice = Advice()
        self._pool = PlayerPool(source, players, **options)
        # A bare `for` over a new collector leaves nobody to close it.
        self._close = weakref.finalize(self, self._pool.close)

    @property
    def package_version(self) -> str | None:
        """The version of the game's ML-Agents package, once a player has connected."""
        return self._pool.package_version

    @property
    def restarts(self) -> list[int]:
        """How often each player has been restarted."""
        return self._pool.restarts

    def __iter__(self) -> "DecisionCollector":
        return self

    def __next__(self) -> Any:
        while not self._full:
            self._play()
        named = self._full.popleft()
        return _NamedBatch(named) if self._behavior is None else named[1]

    def step(self) -> list[tuple[str, TensorDict]]:
        """Answer the players that wait and take in the next messages, and give any full batches.

        Use it in place of iterating where something must happen between batches.
        """
        self._play()
        return self._hand_over()

    def flush(self, *, wait_for_mates: bool = False) -> list[tuple[str, TensorDict]]:
        """Give every outcome that no batch has had yet. This also works after `close`.

        Args:
            wait_for_mates: Keep back each death whose group has not decided since. Pass it if play
                goes on: such a row would show its `mates` as they were before the death.
        """
        if not wait_for_mates:
            for team in self._teams.values():
                team.release()
        self._make_batches(flush=True)
        return self._hand_over()

    def reset(self) -> None:
        """Reset every player. Open decisions are dropped, and outcomes stay for the next batch."""
        for player in range(len(self._pool.players)):
            self._forget(player)
            self._to_reset.add(player)

    def set_environment_parameters(self, parameters: Parameters) -> None:
        """Set numbers or samplers in every player, from its next step or reset on."""
        self._pool.set_parameters(parameters)

    def pop_stats(self, *, histograms: bool = False) -> dict[str, Any]:
        """Give what the games' `StatsRecorder`s have recorded since the last call, as the env's."""
        return summarize(self.pop_statistics(), histograms=histograms)

    def pop_statistics(self) -> dict[str, Statistic]:
        """As `pop_stats`, but each statistic has its `kind`, `value`, `total` and `count`."""
        return self._pool.pop_statistics()

    def close(self) -> None:
        """Stop the players. Closing twice is harmless."""
        self._close()

    def interrupt(self) -> None:
        """From another thread, have the one that plays stop the players and raise `PlayerError`."""
        self._pool.interrupt()

    def shutdown(self) -> None:
        """`close`, as TorchRL's trainers call it."""
        self.close()

    def update_policy_weights_(
        self, weights: TensorDictBase | torch.nn.Module | None = None
    ) -> None:
        """Copy weights into the recorded teams' modules. One that is itself trained needs none."""
        if isinstance(weights, torch.nn.Module):
            weights = TensorDict.from_module(weights)
        self._weights = weights
        for team in self._teams.values():
            self._load_weights(team)

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """For TorchRL's trainers. A game takes its seed at launch, so this can only warn."""
        if seed != self._seed:
            text = f"The game is running already. To seed it, pass DecisionCollector(seed={seed})."
            warnings.warn(text, stacklevel=2)
        return seed

    def state_dict(self) -> dict[str, int]:
        """What keeps trajectory ids unique across a resume. A game's state cannot be saved."""
        return {"version": _STATE_VERSION, "trajectories": self._trajectory_ids.drawn}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`."""
        if state_dict.get("version") != _STATE_VERSION:
            raise DataError(f"This is not a DecisionCollector's state of version {_STATE_VERSION}.")
        ids = self._trajectory_ids
        ids.drawn = max(ids.drawn, int(state_dict["trajectories"]))

    def __enter__(self) -> "DecisionCollector":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _hand_over(self) -> list[tuple[str, TensorDict]]:
        batches, self._full = list(self._full), deque()
        return batches

    def _play(self) -> None:
        """Those who ask are answered in the next call, so that they get a learner's new weights."""
        if not self._close.alive:
            raise PlayerError(
                "This collector is closed, by close() or by an error. Make a new one."
            )
        try:
            self._answer()
            for player, message in self._news():
                if message is None:
                    self._lose(player)
                    continue
                self._unanswered.append(player)
                if player not in self._to_reset:
                    self._take(player, message)
            self._check_behavior()
            self._make_batches(flush=False)
        except BaseException as error:
            self.close()
            if isinstance(error, PlayerSilentError) and self._all_ended:
                raise PlayerSilentError(f"{error} {MAY_WAIT}") from error
            raise

    def _make_batches(self, flush: bool) -> None:
        for name, teams in self._teams_of.items():
            held = sum(team.held for team in teams)
            if held and (flush or held >= self._next_size(name)):
                self._due.pop(name, None)
                self._full.append((name, as_batch(join_teams(teams), self.device)))

    def _next_size(self, behavior: str) -> int:
        if behavior not in self._due:
            size = self._size(behavior) if callable(self._size) else self._size
            self._due[behavior] = _checked_size(size)
        return self._due[behavior]

    def _check_behavior(self) -> None:
        if self._behavior is not None and self._behavior not in self.specs:
            self._rounds += 1
            if self._rounds > _MOST_ROUNDS_WITHOUT:
                raise OptionError(
                    f"No agent of behavior={self._behavior!r} asked in {_MOST_ROUNDS_WITHOUT:,} "
                    f"steps. Choose from {list(self.specs)}."
                )

    def _is_recorded(self, team: Follower) -> bool:
        is_wanted = self._behavior in (None, team.behavior)
        return is_wanted and (self._record is None or self._record(team.behavior, team.team))

    def _load_weights(self, team: Follower) -> None:
        if self._weights is not None and self._is_recorded(team):
            team.runner.load(self._weights)

    def _news(self) -> list[tuple[int, Message | None]]:
        if self._all_ended:  # The editor has no timeout, so nothing else would say why it waits.
            if news := self._pool.wait(PATIENCE):
                return news
            self._advice.silent_after_an_ending()
        return self._pool.wait()

    def _answer(self) -> None:
        answers: dict[int, dict[str, ActionTuple]] = {player: {} for player in self._unanswered}
        self._unanswered = []
        for name, team in self._teams.items():
            if asking := team.asking:
                record = self._is_recorded(team)
                with torch.no_grad(), set_exploration_type(self._exploration):
                    shares = team.act(self._advice, record=record)
                self.decisions[team.behavior, team.team] += asking
                for player, actions in shares.items():
                    answers[player][name] = actions
        for player, answer in answers.items():
            if player in self._to_reset:
                self._to_reset.remove(player)
                self._all_ended.discard(player)
                self._pool.reset(player)
            else:
                self._pool.step(player, answer)

    def _take(self, player: int, message: Message) -> None:
        unity = self._pool.players[player]
        if self._ends_everyone(player, message):
            (self._to_reset if self._reset_when_done else self._all_ended).add(player)
        for name, (asking, ending) in message.items():
            if player in self._to_reset:
                asking = type(asking).empty(unity.specs[name])
            if len(asking.agent_id):
                self._all_ended.discard(player)
                if name not in self._teams:
                    self._add_behavior(name, unity.specs[name])
            if (len(asking.agent_id) or len(ending.agent_id)) and name in self._teams:
                self._teams[name].take(player, unity.launch, asking, ending)

    def _ends_everyone(self, player: int, message: Message) -> bool:
        had_agents = False
        for name, team in self._teams.items():
            if waiting := team.open[player]:
                if waiting.outlast(message[name][1].agent_id):
                    return False
                had_agents = True
        return had_agents

    def _add_behavior(self, name: str, spec: BehaviorSpec) -> None:
        behavior = parse_name(name).behavior
        teams = self._teams_of.setdefault(behavior, [])
        mates = self._mates(behavior) if callable(self._mates) else self._mates
        team = Follower(name, spec, self._pixel_dtype, self._trajectory_ids, mates)
        table = team.table
        self.specs[behavior], specs = table.specs(self.device), table.specs(self.device)
        self.sensor_shapes[behavior] = list(table.body.sensors)
        self.sensor_names[behavior] = [sensor.name for sensor in spec.observation_specs]
        self.goal_sensors[behavior] = list(goal_sensors(spec))
        module = None if self._policy is None else self._policy(behavior, team.team, specs)
        if not (module is None or callable(module)):
            raise OptionError(
                f"policy({behavior!r}, {team.team}, specs) returned a {type(module).__name__}. "
                "Return a module or a function that writes 'action'."
            )
        team.runner = PolicyRunner(table, module, specs, self.device)
        self._load_weights(team)
        self._teams[name] = team
        insort(teams, team, key=lambda each: each.team)

    def _lose(self, player: int) -> None:
        self._forget(player)
        self._to_reset.discard(player)  # Its successor starts with a reset.
        if player in self._all_ended:
            self._all_ended.remove(player)
            log.warning(MAY_WAIT)

    def _forget(self, player: int) -> None:
        for team in self._teams.values():
            team.forget(player)


def _exploration(given: ExplorationType | str) -> ExplorationType:
    names = ExplorationType.__members__
    if (name := str(getattr(given, "name", given)).upper()) not in names:
        raise OptionError(f"exploration_type={given!r} is not offered. Choose from {list(names)}.")
    return names[name]


def _checked_size(size: object) -> int:
    if not isinstance(size, Integral) or int(size) < 1:
        raise OptionError(
            f"decisions_per_batch gives {size!r}. Pass a whole number, 1 or more, or a function "
            "that gives one for each behaviour."
        )
    return int(size)


def _check(policy: object, record: object, options: dict[str, Any]) -> None:
    if given := [name for name in _LAYOUT_OPTIONS if name in options]:
        raise OptionError(
            f"A DecisionCollector has no areas, seats or warm-up. Leave out {', '.join(given)}."
        )
    if isinstance(policy, torch.nn.Module) or not (policy is None or callable(policy)):
        raise OptionError(
            f"policy is a {type(policy).__name__}, but must be a function that makes one for each "
            "behaviour and team. To use one module, pass lambda behavior, team, specs: module."
        )
    if not (record is None or callable(record)):
        raise OptionError(f"record={record!r} must be a function of (behavior, team).")
