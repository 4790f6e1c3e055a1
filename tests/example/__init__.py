import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# The example and the benchmark are scripts, which import their neighbours by bare name.
sys.path += [str(ROOT / "examples"), str(ROOT / "benchmarks")]
