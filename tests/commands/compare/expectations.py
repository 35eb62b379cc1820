"""Short ways to run a pair and to say what its report must hold."""

from kits import PADDLE, TORCH, weight

import onnxdiff

IMAGE = weight("image", 2, 8, 4, 6, scale=1)
TOKENS = weight("tokens", 2, 24, 8, scale=1)


def compare(build, inputs=IMAGE, other=None, **options):
    """`build` makes a model from a kit. It makes both sides, unless `other` makes torch's."""
    return onnxdiff.compare(build(PADDLE), (other or build)(TORCH), inputs, **options)


def function(run):
    """A builder for a model without parameters."""
    return lambda kit: kit.block(lambda s, *args: run(kit, *args))


def assert_match(report):
    assert report.verdict == "match", str(report)
    assert report.coverage.not_judged == 0, str(report)


def only_finding(report, cause="definition"):
    assert [finding.cause for finding in report.findings] == [cause], str(report)
    assert report.verdict == "mismatch"
    return report.findings[0]


def note_texts(report):
    return " ".join(note.message for note in report.notes)
