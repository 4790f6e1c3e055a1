"""What an evaluation found: its statistics, its table and its file."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import NormalDist, fmean, stdev

import numpy as np

from torchrl_groupstack.learn.evaluation.quotas import Episode, Match
from torchrl_groupstack.training.files import write_atomically

FORMAT = 1  # of each entry in evaluation.json
CONFIDENCE = 0.95

Interval = tuple[float, float]


@dataclass(frozen=True)
class Evaluation:
    """How well one behaviour played. The manual's page on evaluation explains each field."""

    checkpoint: str
    teams: list[int]
    lessons: dict[str, str]
    episodes: int
    mean: float
    std: float
    interval: Interval | None
    decisions: float
    group_mean: float | None = None
    group_interval: Interval | None = None
    wins: int | None = None
    draws: int | None = None
    losses: int | None = None
    score: float | None = None
    score_interval: Interval | None = None


def statistics_of(episodes: Sequence[Episode], is_match: bool) -> dict:
    """The fields of an `Evaluation` that come from its episodes."""
    returns = [episode.reward for episode in episodes]
    found: dict = {
        "episodes": len(returns),
        "mean": fmean(returns),
        "std": stdev(returns) if len(returns) > 1 else 0.0,
        "interval": mean_interval(returns, [episode.cluster for episode in episodes]),
        "decisions": fmean(episode.decisions for episode in episodes),
    }
    matches = list({each.match: None for each in episodes if each.match and each.match.finishers})
    # One that joined late has missed some of its group's reward.
    eldest = [max(m.finishers, key=lambda each: each.decisions) for m in matches if m.is_grouped]
    if shared := [episode.group_reward for episode in eldest]:
        found["group_mean"] = fmean(shared)
        found["group_interval"] = mean_interval(shared, range(len(shared)))
    if is_match and matches:
        results = Counter(map(_result, matches))
        found |= {name: results[name] for name in ("wins", "draws", "losses")}
        found["score"] = (results["wins"] + results["draws"] / 2) / len(matches)
        found["score_interval"] = share_interval(found["score"], len(matches))
    return found


def _result(match: Match) -> str:
    prize = sum(each.prize for each in match.finishers)
    if prize == 0:
        return "draws"
    return "wins" if prize > 0 else "losses"


def mean_interval(values: Sequence[float], clusters: Sequence[Hashable]) -> Interval | None:
    """Student's interval, where values are independent only between clusters.

    With n values in k clusters, and d the sum of one cluster's deviations from the mean:

        error = sqrt(k / (k - 1) * sum(d ** 2)) / n
    """
    mean, deviations = fmean(values), defaultdict[Hashable, float](float)
    for value, cluster in zip(values, clusters, strict=True):
        deviations[cluster] += value - mean
    if (count := len(deviations)) < 2:
        return None
    error = math.sqrt(count / (count - 1) * sum(d * d for d in deviations.values())) / len(values)
    margin = _student(count - 1) * error
    return mean - margin, mean + margin


def _student(freedom: int) -> float:
    """The two-sided quantile. With t = sqrt(freedom) tan(a), the density is cos(a)^(freedom-1)."""
    edges = np.linspace(0, math.pi / 2, 100_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(CONFIDENCE * mass[-1], mass, edges[1:]))


def share_interval(share: float, count: int) -> Interval:
    """Wilson's interval, which has a width also when every match is won."""
    weight = NormalDist().inv_cdf((1 + CONFIDENCE) / 2) ** 2 / count
    margin = math.sqrt(weight * share * (1 - share) + weight**2 / 4)
    low, high = ((share + weight / 2 + side) / (1 + weight) for side in (-margin, margin))
    return max(low, 0.0), min(high, 1.0)


def write(evaluations: Mapping[str, Evaluation], path: Path) -> None:
    content = {name: asdict(each) | {"format": FORMAT} for name, each in evaluations.items()}
    write_atomically(path, json.dumps(content, indent=2).encode())


def table(evaluations: Mapping[str, Evaluation]) -> str:
    """A row for each behaviour, without the columns that none has."""
    rows = [_cells(name, each) for name, each in evaluations.items()]
    columns = [[title, *(row[title] for row in rows)] for title in rows[0]]
    columns = [column for column in columns if any(column[1:])]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))


def _cells(name: str, found: Evaluation) -> dict[str, str]:
    is_match = found.score is not None
    return {
        "behaviour": name,
        "team": ",".join(map(str, found.teams)) if is_match else "",
        "episodes": str(found.episodes),
        "return (95%)": _estimate(found.mean, found.interval),
        "std": f"{found.std:.3f}",
        "group return (95%)": _estimate(found.group_mean, found.group_interval),
        "wins/draws/losses": f"{found.wins}/{found.draws}/{found.losses}" if is_match else "",
        "score (95%)": _estimate(found.score, found.score_interval),
    }


def _estimate(value: float | None, interval: Interval | None) -> str:
    if value is None:
        return ""
    return f"{value:.3f} ({interval[0]:.3f} to {interval[1]:.3f})" if interval else f"{value:.3f}"
