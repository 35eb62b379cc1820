"""The mutation benchmark. `benchmarks/mutants.py` runs it, and the tests run a slice of it."""

import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "tests/commands/compare"))  # the block networks
