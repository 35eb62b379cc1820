"""Small sequence networks, on inputs of the magnitudes that users have."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from kits import Kit
from numpy.random import Generator

from mutation.layers import LAYERS, WIDTH, Weights

VOCABULARY, FRAME, CLASSES = 32000, 16, 5
SOURCES = {
    "features": lambda random, shape: random.standard_normal((*shape, FRAME), "f"),
    "token ids": lambda random, shape: random.integers(VOCABULARY, size=shape),
    "raw audio": lambda random, shape: random.normal(0, 3000, (shape[0], shape[1] * FRAME)).round().astype("f"),
    "quiet audio": lambda random, shape: random.normal(0, 0.01, (shape[0], shape[1] * FRAME)).astype("f"),
    "pixels": lambda random, shape: random.integers(256, size=(*shape, FRAME)).astype("f"),
}


@dataclass(frozen=True)
class Network:
    source: str
    layers: tuple[str, ...]
    name: str
    """Fixes the weights."""

    def model(self, kit: Kit, *, trained: bool, variants: dict[str, str] | None = None) -> Any:
        def run(s: Any, x: Any, mask: Any = None) -> Any:
            x = s.stem(x)
            for name in self.layers:
                x = getattr(s, name)(x, mask)
            return s.head(x)

        parts = {"stem": _stem(kit, self.source, Weights(f"{self.name}.stem", trained))}
        for name in self.layers:
            parts[name] = LAYERS[name](kit, Weights(f"{self.name}.{name}", trained), (variants or {}).get(name))
        model = kit.block(run, **parts, head=Weights(self.name, trained).linear(kit, "head", CLASSES))
        model.eval()
        return model

    def inputs(self, random: Generator, batch: int, length: int, *, padded: bool = False) -> list[np.ndarray]:
        """The values, and a mask where a layer takes one."""
        values = SOURCES[self.source](random, (batch, length))
        if not {"attention", "masked_mean"} & set(self.layers):
            return [values]
        lengths = random.integers(2, length - 1, (batch, 1)) if padded else np.full((batch, 1), length)
        return [values, (np.arange(length) < lengths).astype("int64")]


def _stem(kit: Kit, source: str, weights: Weights) -> Any:
    if source == "token ids":
        return kit.load(kit.nn.Embedding(VOCABULARY, WIDTH), weight=3 * weights.drawn("table", VOCABULARY, WIDTH))

    def run(s: Any, x: Any) -> Any:
        if source == "pixels":
            return s.project((x / 255 - 0.45) / 0.225)
        if source == "features":
            return s.project(x)
        frames = x.reshape([x.shape[0], -1, FRAME])
        return s.project(frames / 4096) if source == "raw audio" else s.norm(s.project(frames))

    project = kit.linear(weights.drawn("project", WIDTH, FRAME))
    return kit.block(run, project=project, **{"norm": kit.nn.LayerNorm(WIDTH)} if source == "quiet audio" else {})
