"""Faults that syncing, randomness or an odd result could hide."""

from types import SimpleNamespace

import paddle
import torch
from expectations import IMAGE, compare, function, note_texts, only_finding
from kits import PADDLE, TORCH, weight

import onnxdiff


def test_a_table_that_no_checkpoint_holds_is_not_synced():
    def build(kit):
        model = kit.block(lambda s, x: s.mix(x + s.table), mix=kit.linear(weight("mix", 6, 6)))
        flag = {"persistable" if kit.is_paddle else "persistent": False}
        model.register_buffer("table", kit.tensor(weight(f"table {kit.is_paddle}", 4, 6)), **flag)
        return model

    assert "table" in only_finding(compare(build, sync_weights=True), "weights").message


def test_layers_that_are_synced_across_their_names_get_a_note():
    def build(kit):
        layers = {name: kit.linear(weight(f"{name} {kit.is_paddle}", 6, 6)) for name in ("left", "right")}
        order = ("left", "right")[:: 1 if kit.is_paddle else -1]
        return kit.block(lambda s, x: getattr(s, order[0])(x) - getattr(s, order[1])(x), **layers)

    assert "play each other's part" in note_texts(compare(build, sync_weights=True))


def test_a_result_inside_an_object_is_compared():
    hidden = function(lambda k, x: (k.F.relu(x), SimpleNamespace(y=k.ops.tanh(x) if k.is_paddle else k.F.sigmoid(x))))
    assert "tanh" in compare(hidden).findings[0].message
    assert compare(function(lambda k, x: (y := k.F.relu(x), SimpleNamespace(y=y)))).verdict == "match"


def test_a_list_of_numbers_is_one_output():
    listing = function(lambda k, x: (x.argmin(-1) if k.is_paddle else x.argmax(-1)).tolist())
    assert only_finding(compare(listing)).a.op.endswith("argmin")


def test_an_unscaled_bernoulli_mask_is_no_match():
    def run(kit, x):
        mask = kit.ops.ones_like(x).bernoulli_(0.8)
        return x * (mask if kit.is_paddle else mask / 0.8)

    assert compare(function(run), train=True).verdict != "match"


def test_a_weight_decay_shows_at_a_fine_tuning_rate():
    optimizers = (
        lambda model: paddle.optimizer.AdamW(2e-5, parameters=model.parameters(), weight_decay=0.0),
        lambda model: torch.optim.AdamW(model.parameters(), 2e-5),
    )
    models = [kit.linear(weight("decayed", 6, 6)) for kit in (PADDLE, TORCH)]
    finding = only_finding(onnxdiff.compare(*models, IMAGE, steps=3, optimizer=optimizers))
    assert finding.verified and "weight_decay=0.01" in finding.fix


def test_a_model_that_returns_other_values_when_not_recorded_is_no_match():
    def off_by(factor):
        def run(kit, x):
            recorded = kit.is_paddle or torch.overrides.has_torch_function((x,))
            return kit.ops.tanh(x) if recorded else kit.ops.tanh(x) * factor

        return compare(function(run))

    assert off_by(1.01).verdict == "inconclusive"
    assert off_by(1 + 3e-7).verdict == "match"
