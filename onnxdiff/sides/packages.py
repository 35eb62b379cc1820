"""Find installed packages that write the same files, of which pip says nothing."""

import re
from collections import defaultdict
from functools import cache
from importlib.metadata import distributions

# NVIDIA's other packages for CUDA 13 have folders of their own.
_BUILDS = re.compile(r"(nvidia-(?:cudnn|nccl|cusparselt|nvshmem))-cu\d+|(onnxruntime|paddlepaddle)(?:-gpu)?")


@cache
def overwritten_packages() -> str | None:
    """Sentences for a message, if this environment has two builds of one library."""
    builds = defaultdict(set)
    for each in distributions():
        if found := _BUILDS.fullmatch((each.name or "").lower().replace("_", "-")):
            builds[found[1] or found[2], str(each.locate_file(""))].add(found[0])
    if not (mixed := sorted(" and ".join(sorted(names)) for names in builds.values() if len(names) > 1)):
        return None
    return (
        f"This environment has packages that overwrite each other's libraries: {'; '.join(mixed)}. "
        "Give each framework an environment of its own, as `make gpu` does, and name it with --python-a or --python-b."
    )
