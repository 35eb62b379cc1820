"""What `--sync-weights`, `--random-weights` and `--map` must reach, and what they say where they cannot."""

import re

import numpy as np
import paddle
import pytest
import torch
from expectations import IMAGE, TOKENS, assert_match, compare, function, note_texts, only_finding
from kits import PADDLE, TORCH, weight

import onnxdiff
from onnxdiff.commands.convert import convert_checkpoint

IDS = np.array([[3, 1, 4, 2], [2, 4, 1, 1]])


def own(kit, name, *shape):
    """A weight that the two sides do not share."""
    return weight(f"{name} {kit.is_paddle}", *shape)


def test_a_library_that_overwrites_numpy_bool_ends_nothing(monkeypatch):
    monkeypatch.setattr(np, "bool", bool)
    assert_match(compare(function(lambda kit, x: kit.ops.where(x > 0.1, x, 0.5 * x))))
    assert np.bool is bool


def growing(kit):
    def run(s, x):
        for layer in s.body:
            x = layer(x) * 30
        return s.norm(s.last(x))

    body = kit.nn.Sequential(*(kit.linear(weight(f"{n}", 8, 8)) for n in range(4)))
    norm = kit.nn.LayerNorm(8, 1e-6 if kit.is_paddle else 1e-5)
    return kit.block(run, body=body, last=kit.linear(weight("last", 8, 8)), norm=norm)


def test_random_weights_keep_values_small_enough_to_show_an_epsilon():
    report = compare(growing, TOKENS, random_weights=True)
    assert "epsilon" in only_finding(report).message and "so large" not in note_texts(report)


def test_huge_and_saturated_values_get_a_note_and_masked_scores_none():
    assert "so large" in note_texts(compare(function(lambda kit, x: kit.F.relu(x * 1e6))))
    assert "saturated" in note_texts(compare(function(lambda kit, x: kit.F.sigmoid(x * 100))))
    mask = np.where(np.arange(6) < 2, 0, -1e9).astype("float32")
    assert not compare(function(lambda kit, x: kit.F.softmax(x + kit.tensor(mask), -1))).notes


def mixture(kit):
    """As in transformers 5: torch stacks the experts, packs gate and up, and indexes by a tensor."""

    def run(s, x):
        chosen, y = s.router(x).argmax(-1), kit.ops.zeros_like(x)
        for e in range(3) if kit.is_paddle else torch.unique(chosen):
            rows = kit.ops.nonzero(chosen == e)[:, 0]
            if kit.is_paddle:
                part = s.experts[e].down(kit.F.silu(s.experts[e].gate(x[rows])) * s.experts[e].up(x[rows]))
                y = paddle.index_add(y, rows, 0, part)
            else:
                gate, up = kit.F.linear(x[rows], s.gate_up[e]).chunk(2, -1)
                y = y.index_add(0, rows, (kit.F.silu(gate) * up) @ s.down[e].T)
        return y

    parts = {"gate_up": own(kit, "gate_up", 3, 16, 8), "down": own(kit, "down", 3, 8, 8)}
    if kit.is_paddle:
        layers = ({x: kit.linear(own(kit, f"{x}{e}", 8, 8)) for x in ("gate", "up", "down")} for e in range(3))
        parts = {"experts": kit.nn.LayerList([kit.block(None, **each) for each in layers])}
    return kit.block(run, router=kit.linear(own(kit, "router", 3, 8)), **parts)


def test_experts_that_a_tensor_picks_are_synced():
    assert_match(compare(mixture, TOKENS[0], sync_weights=True))


def spectral(kit, form, sign=1):
    def run(s, x):
        y = kit.ops.fft.rfft(x)
        if form == "written out":
            p, q = kit.ops.real(y), kit.ops.imag(y)
            y = kit.ops.complex(p * s.w_re - sign * q * s.w_im, p * s.w_im + q * s.w_re)
        elif form == "joined":
            y = y * kit.ops.complex(s.second, s.first)
        else:
            y = y * (paddle.as_complex(s.w) if form == "packed" else s.w)
        return kit.ops.fft.irfft(y, 8)

    first, second = (own(kit, name, 2, 24, 5) for name in "12")
    parts = {
        "written out": {"w_im": first, "w_re": second},
        "joined": {"first": first, "second": second},
        "packed": {"w": np.stack([first, second], -1)},
        "complex": {"w": first + 1j * second},
    }
    return kit.block(run, **parts[form])


@pytest.mark.parametrize(("form", "order"), [("written out", -1), ("joined", 1), ("packed", 1)])
def test_a_complex_weight_is_synced_with_its_parts_either_way(form, order, tmp_path):
    a, b = (spectral(PADDLE, form), spectral(TORCH, "complex"))[::order]
    rules, source, output = tmp_path / "map.toml", tmp_path / "b.ckpt", tmp_path / "a.pt"
    assert_match(onnxdiff.compare(a, b, TOKENS, sync_weights=True, save_map=rules))
    (torch if order == 1 else paddle).save(b.state_dict(), str(source))
    convert_checkpoint(source, rules, output)
    assert all(np.array_equal(x, a.state_dict()[key].numpy()) for key, x in torch.load(output).items())


def test_a_complex_product_has_its_gradients_compared_and_a_wrong_sign_found():
    right, wrong = (spectral(PADDLE, "written out", sign) for sign in (1, -1))
    assert_match(onnxdiff.compare(right, spectral(TORCH, "complex"), TOKENS, sync_weights=True, backward=True))
    only_finding(onnxdiff.compare(wrong, spectral(TORCH, "complex"), TOKENS, sync_weights=True))


def branches(kit, names=("left", "right")):
    def run(s, x):
        maps = [kit.F.relu(getattr(s, name)(x)) for name in names]
        return s.head(kit.concat(maps[:: -1 if kit.is_paddle else 1], 1))

    layers = {name: kit.conv(own(kit, name, 2, 8, 1, 1), own(kit, name, 2)) for name in names}
    return kit.block(run, head=kit.conv(own(kit, "head", 1, 4, 1, 1)), **layers)


def test_branches_of_one_name_that_are_joined_in_reverse_are_that_one_finding():
    assert "concat" in only_finding(compare(branches, sync_weights=True)).a.op
    assert_match(compare(branches, other=lambda kit: branches(kit, ("one", "two")), sync_weights=True))


def table(kit):
    """Paddle appends the row that torch stores."""
    if not kit.is_paddle:
        return kit.block(lambda s, ids: s.embed(ids), embed=kit.nn.Embedding(6, 8, padding_idx=5))
    rows = own(kit, "rows", 5, 8)
    return kit.block(lambda s, ids: kit.concat([s.rows, paddle.zeros([1, 8])], 0)[ids], rows=rows)


def test_weights_that_cannot_be_synced_are_named_with_a_rule_that_syncs_them(tmp_path):
    report = compare(table, IDS, sync_weights=True)
    assert report.verdict == "inconclusive" and not report.findings, report
    [note] = (note for note in report.notes if "rows [5, 8]" in note.message)
    rules, text = tmp_path / "map.toml", "\n".join(re.findall("`(.*?)`", note.fix))
    rules.write_text(text)
    with pytest.raises(onnxdiff.OnnxdiffError, match=r"rule 1 .* shape \[6, 8\], and a's rows has \[5, 8\]"):
        compare(table, IDS, weight_map=rules)
    rules.write_text(text.replace('"x"', '"x[:5]"'))
    assert_match(compare(table, IDS, weight_map=rules))
    assert compare(table, IDS, weight_map=rules, backward=True).verdict == "inconclusive"
    with pytest.raises(onnxdiff.OnnxdiffError):
        compare(table, IDS, weight_map=rules, save_map=rules)


def test_a_map_goes_before_names_and_structure(tmp_path):
    rules = tmp_path / "map.toml"
    swap = 'transform = "concat([x[:, 2:], x[:, :2]], 1)"'
    rules.write_text(f'format = 1\n[[rule]]\nto = "head.weight"\nfrom = ["head.weight"]\n{swap}')
    assert_match(compare(branches, weight_map=rules))


def test_a_saved_map_is_taken_back(tmp_path):
    compare(mixture, TOKENS[0], sync_weights=True, save_map=tmp_path / "map.toml")
    assert_match(compare(mixture, TOKENS[0], weight_map=tmp_path / "map.toml"))


def test_a_kernel_of_another_size_is_still_the_layers_fault():
    def build(kit):
        size = 3 if kit.is_paddle else 5
        return kit.conv(own(kit, "w", 2, 8, size, size), padding=size // 2)

    only_finding(compare(build, IMAGE, sync_weights=True))


@pytest.mark.parametrize("row", [0.0, 1.0])
def test_a_checkpoint_is_checked_on_the_padding_id_that_the_sample_lacks(row, tmp_path):
    def build(kit):
        rows = own(kit, "rows", 6, 8)
        rows[0] *= row
        return kit.load(kit.nn.Embedding(6, 8, padding_idx=0), weight=rows)

    report = compare(build, IDS, sync_weights=True, save_weights=tmp_path / "a.pdparams")
    assert (report.verdict == "match") == (tmp_path / "a.pdparams").exists() == (not row), report
