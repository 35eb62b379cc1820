"""A reproducer for random calls, whose single results always differ: it compares statistics over many runs."""

from dataclasses import replace

from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES
from onnxdiff.errors import NotEvaluable
from onnxdiff.reproducers.body import Body
from onnxdiff.reproducers.cropping import Crop, cropped
from onnxdiff.reproducers.forward import both_scripted, scene_of
from onnxdiff.reproducers.measuring import measure
from onnxdiff.reproducers.scene import Scene
from onnxdiff.reproducers.script import Draft, function
from onnxdiff.verify.experiment import on_same_weights
from onnxdiff.verify.model_pair import ModelPair

_LONGEST_AXIS = 8
_STATISTICS = '''\
def statistics(run):
    """The share of zeros, its variance, the mean and the mean square over many runs, and their standard errors."""
    draws = np.array([run().ravel() for _ in range(200)], "float64")
    zeros = (draws == 0).mean(1)
    table = np.array([zeros, (zeros - zeros.mean()) ** 2, draws.mean(1), (draws**2).mean(1)])
    return table.mean(1), table.std(1) / np.sqrt(len(draws))'''
_EVALUATION = """\
(a, error_a), (b, error_b) = statistics(run_a), statistics(run_b)
tolerance = 6 * np.hypot(error_a, error_b) + 1e-5 * np.abs(b)  # What chance and rounding can explain."""


def of_draws(models: ModelPair, region: Region) -> Draft:
    scene = _smaller(scene_of(region, on_same_weights(models)))
    # A scene switches dropout off.
    a, b = (replace(x, steps=tuple(replace(s, overrides={}) for s in x.steps)) for x in both_scripted(scene))
    frameworks = sorted({a.framework, b.framework})
    bodies = (function(f"run_{name}()", Body(x, scene.arrays).text()) for name, x in zip(SIDES, (a, b), strict=True))
    return Draft(
        (a.name, b.name),
        frameworks,
        (*bodies, _STATISTICS),
        scene.arrays,
        None,
        "\n".join([*sorted({a.syntax.seed, b.syntax.seed}), _EVALUATION]),
        "Random draws differ in any case, so this compares their statistics.",
    )


def _smaller(scene: Scene) -> Scene:
    """Only one call on one array is cropped, since nothing here tells whether a crop has changed the fault."""
    if len(scene.arrays) != 1 or any(len(scripted.steps) > 1 for scripted in scene.scripted_sides):
        return scene
    ((name, array),) = scene.arrays.items()
    smaller = scene
    try:
        for axis, size in enumerate(array.shape):
            smaller = cropped(smaller, Crop(size, frozenset({(name, axis)}), 0, min(size, _LONGEST_AXIS)))
        return smaller if measure(smaller, bounded=False).a.any() else scene
    except NotEvaluable:
        return scene
