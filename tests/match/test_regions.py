"""Where the matcher cuts, and what it pairs."""

import numpy as np
import torch
from kits import PADDLE, TORCH, weight
from matching import matched

from onnxdiff.core.operations import label
from onnxdiff.match.alignment import align
from onnxdiff.match.outputs import cached_values

X = weight("rows", 4, 6, scale=1)


def block(run, kit=TORCH, **parts):
    return kit.block(lambda s, *args: run(s, *args), **parts)


def spelling(models):
    """For each region with calls, both sides' operations."""
    calls = (
        [[label(call.place.op) for call in region.subgraph(side).calls] for side in "ab"] for region in models.regions
    )
    return [each for each in calls if any(each)]


def test_alignment_keeps_the_order_and_skips_what_one_side_lacks():
    a, b = "abcd", "axbd"
    assert align(4, 4, lambda row, columns: np.array([float(a[row] == x) for x in b[columns]])) == [
        (0, 0),
        (1, 2),
        (3, 3),
    ]


def test_a_fused_call_shares_a_region_with_its_written_out_form():
    fused, written = block(lambda s, x: TORCH.F.silu(x).tanh()), block(lambda s, x: (x * x.sigmoid()).tanh())
    with matched(fused, written, X) as models:
        assert spelling(models) == [[["silu"], ["sigmoid", "mul"]], [["tanh"], ["tanh"]]]


def test_a_fault_takes_one_region_and_the_later_calls_pair_again():
    a, b = block(lambda s, x: x.sigmoid().exp().tanh()), block(lambda s, x: x.sigmoid().sin().tanh())
    with matched(a, b, X) as models:
        assert spelling(models) == [[["sigmoid"]] * 2, [["exp"], ["sin"]], [["tanh"]] * 2]


def test_weights_pair_by_structure_whatever_their_names_and_layouts():
    first, last = weight("first", 5, 6), weight("last", 3, 5)
    a = block(lambda s, x: s.y(s.z(x).tanh()), PADDLE, y=PADDLE.linear(2 * last), z=PADDLE.linear(2 * first))
    b = block(lambda s, x: s.z(s.y(x).tanh()), y=TORCH.linear(first), z=TORCH.linear(last))
    with matched(a, b, X) as models:
        names = [tuple(use.piece.parameter for use in pair) for pair in models.weights if pair.layout]
    assert names == [("z.weight", "y.weight"), ("y.weight", "z.weight")]


def test_a_selection_that_happens_to_keep_every_row_ends_no_region():
    def scattered(s, x):
        result, kept = torch.zeros_like(x[:, 0]), x[:, 0] > -100
        result[kept] = x[:, 1][kept].exp()
        return result

    with matched(block(lambda s, x: x[:, 1].exp()), block(scattered), X) as models:
        selected = models.graphs["b"].sized_by_data
        assert selected and all(region.b.output not in selected for region in models.regions)


def test_a_cache_is_what_attention_reads_as_keys_and_values():
    def attend(s, x):
        q, k, v = (f(x)[None, None] for f in (torch.tanh, torch.sin, torch.cos))
        return {"cached": TORCH.F.scaled_dot_product_attention(q, k, v), "q": q, "k": k, "last": v[:, :, -2:]}

    with matched(block(attend), block(attend), X) as models:
        graph = models.graphs["a"]
        assert [path for path, value in graph.capture.outputs.items() if value in cached_values(graph)] == ["k", "last"]


def test_walks_through_the_graph():
    model = block(lambda s, x: (x.sin().exp(), x.cos(), x.tan())[:2])
    with matched(model, model, X) as models:
        graph = models.graphs["a"]
        sin, exp, cos = graph.calls
        assert graph.behind(exp.outputs) == [sin, exp] and graph.after(sin.inputs) == [sin, exp, cos]
        cut = (exp.index, sin.outputs[0])
        assert graph.between([(None, exp.outputs[0])], cut.__eq__) == ([exp], [cut])
