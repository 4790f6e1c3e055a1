"""Named probes: one for each hard thing in Unity's example scenes."""

from typing import Any

from torchrl_groupstack.standin.messages import Sensor
from torchrl_groupstack.standin.scenes.probe import Team

STAMP = Sensor((6,), "VectorSensor_size6")
ALONE = {"pay": 0.2, "end": 0.02}
MATCH = {"pay": 0.05, "pay_group": 0.02, "end_area": 0.005, "interrupt_area": 0.002}


def _side(name: str, size: int, *sensors: Sensor) -> Team:
    return Team(name, size, sensors, continuous=0, branches=(3, 3, 3), masked=True, grouped=True)


def _soccer(team: int, colour: str) -> Team:
    rays = Sensor((8,), f"{colour}RayPerceptionSensor"), Sensor((4,), f"{colour}RayReverse")
    return _side(f"SoccerTwos?team={team}", 2, *rays)


def _camera(name: str, camera: Sensor, **options: Any) -> dict[str, Any]:
    return {"teams": [Team(name, sensors=(camera, STAMP), **options)], "rates": ALONE}


PROBES: dict[str, dict[str, Any]] = {
    "solo": {"areas": 12, "max_step": 60, "rates": ALONE},
    "teams": {
        "teams": [_soccer(0, "Blue"), _soccer(1, "Purple")],
        "rates": MATCH,
        "ignores_reset": True,
    },
    "unequal": {
        "teams": [
            _side("Striker?team=1", 2, Sensor((7,), "Forward"), Sensor((3,), "Reverse")),
            _side("Goalie?team=0", 1, Sensor((12,), "Physics: Body (1).rays")),
        ],
        "rates": MATCH,
    },
    "dungeon": {
        "teams": [Team("Dungeon?team=0", 3, continuous=0, branches=(7,), grouped=True)],
        "rates": {**MATCH, "pay_group": 0.04, "die": 0.015, "end_area": 0.01},
        "ignores_reset": True,
    },
    "rates": {
        "teams": [Team("Rates?team=0", 3, grouped=True, periods=(2, 6, 0))],
        "areas": 2,
        "rates": {**MATCH, "pay": 0.3},
    },
    "late": {
        "teams": [Team("Early?team=0"), Team("Late Comer?team=0", starts_at=32)],
        "areas": 2,
        "rates": ALONE,
    },
    "switch": {
        "teams": [Team("SmallWall?team=0", switches_to="BigWall?team=0")],
        "areas": 8,
        "rates": {**ALONE, "switch": 0.02},
        "events": [(0, "switch", body) for body in (1, 4, 6)],
    },
    "respawn": {
        "teams": [Team("Basic?team=0", continuous=0, branches=(3,), periods=(0,))],
        "areas": 1,
        "rates": {"pay": 0.2, "respawn": 0.05},
    },
    "grid": _camera(
        "GridWorld?team=0",
        Sensor((3, 8, 10), "CameraSensor", png=True),
        continuous=0,
        branches=(5,),
        masked=True,
        periods=(0,),
    ),
    "camera": _camera(
        "Camera?team=0", Sensor((8, 10, 3), "CameraSensor", png=True, channels_first=False)
    ),
    "food": _camera(
        "FoodCollector?team=0",
        Sensor((5, 8, 8), "GridSensor", png=True),
        continuous=3,
        branches=(2,),
    ),
    "sorter": {
        "teams": [
            Team(
                "Sorter?team=0",
                sensors=(Sensor((5, 4), "BufferSensor"), STAMP, Sensor((0,)), Sensor((2,))),
                continuous=0,
                branches=(3, 3, 3),
            )
        ],
        "rates": ALONE,
    },
}
GROWING: dict[str, Any] = {
    "teams": [Team("Ant?team=0", 256, spawn_period=10)],
    "areas": 1,
    "rates": {"pay": 0.1, "end": 0.01, "respawn": 0.002},
}
