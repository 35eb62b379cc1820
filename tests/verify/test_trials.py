"""The second proof: faults that only other inputs show, and equal models whose regions do not pair."""

import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import onnxdiff
from onnxdiff.core.inputs import Inputs
from onnxdiff.errors import NotEvaluable, OnnxdiffError
from onnxdiff.verify.trials import inputs as vary
from onnxdiff.verify.trials.roles import Role
from onnxdiff.verify.trials.variations import Variations

X = np.random.default_rng(0).standard_normal((1, 5, 8), "float32")
ONES = np.ones((1, 5), "int64")


class Net(nn.Module):
    def __init__(self, forward):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last, self.up = nn.Linear(8, 8), nn.Linear(8, 4), nn.Linear(8, 8, bias=False)
        nn.init.zeros_(self.up.weight)
        self.run, self.kept = forward, None

    def forward(self, *inputs):
        return self.run(self, *inputs)


def compare(a, b, *inputs, **options):
    return onnxdiff.compare(Net(a), Net(b), inputs or X, **options)


def plain(m, x):
    return m.last(m.first(x))


def streaming(decay):
    def forward(m, x):
        h = m.first(x) if m.kept is None else m.first(x) + decay * m.kept
        m.kept = h.detach()
        return m.last(h)

    return forward


def windowed(m, x):
    return plain(m, x[:, -16:]).sum(1)


def masked(m, x, mask):
    return (plain(m, x) * mask[..., None]).sum(1)


HIDDEN = {
    "a batch of 3": (lambda m, x: plain(m, x - x.mean((0, 1))), lambda m, x: plain(m, x - x.mean(1, True)), X),
    "inputs of [1, 37, 8]": (lambda m, x: plain(m, x).sum(1), windowed, X),
    "values times 8": (lambda m, x: F.relu(m.first(x)), lambda m, x: F.relu6(m.first(x)), X),
    "padding": (lambda m, x, mask: plain(m, x).sum(1), masked, X, ONES),
    "other values in the constant weights": (plain, lambda m, x: m.last(m.first(x) + m.up(x)), X),
}


@pytest.mark.parametrize("trial", HIDDEN)
def test_a_trial_shows_what_the_given_input_hides(trial):
    report = compare(*HIDDEN[trial])
    assert report.verdict == "mismatch"
    assert [(x.cause, x.trial) for x in report.findings] == [("definition", trial)]
    assert report.regions[report.findings[0].region].result == "definition"
    assert "It shows with" in report._repr_html_()
    assert json.loads(report.to_json())["findings"][0]["trial"] == trial


def test_a_second_call_shows_the_state_that_the_first_left():
    report = compare(streaming(0.9), streaming(0.1))
    assert [x.trial for x in report.findings] == ["a second call"]


def test_pixels_are_varied_though_they_are_whole_numbers():
    pixels = np.random.default_rng(0).integers(0, 256, X.shape).astype("float32")
    assert compare(*HIDDEN["a batch of 3"][:2], pixels).verdict == "mismatch"


def test_the_scores_show_what_an_argmax_hides():
    def labels(decay):
        return lambda m, x: streaming(decay)(m, x).argmax(-1)

    def quiet(forward):
        return lambda m, x: (forward(m, x) + torch.tensor([9.0, 0, 0, 0])).argmax(-1)

    a, b, *_ = HIDDEN["a batch of 3"]
    assert [x.trial for x in compare(quiet(a), quiet(b)).findings] == ["a batch of 3"]
    assert compare(labels(0.9), labels(0.9)).verdict == "match"


def generating(padded_position, steps, needs_mask=lambda mask: not mask.all()):
    """The position of a padded token reaches no other token, as long as the padding comes first."""

    def forward(m, ids, mask):
        for step in range(steps):
            if step:
                mask = torch.cat([mask, torch.ones(len(ids), 1, dtype=mask.dtype)], 1)
            positions = (mask.cumsum(1) - 1).masked_fill(mask == 0, padded_position)
            x = F.embedding(ids, m.first.weight) + 0.01 * positions[..., None]
            # As in transformers, a mask with no padding may be left out, which saves calls.
            seen = x + x * (mask[..., None] - 1) if needs_mask(mask) else x
            scores = m.last(x + 0.01 * seen.sum(1, True)) + torch.tensor([9.0, 0, 0, 0])
            ids = torch.cat([ids, scores[:, -1].argmax(-1, True)], 1)
        return ids[:, -steps:]

    return forward


@pytest.mark.parametrize("steps", [1, 2])
def test_padded_positions_that_reach_no_generated_token_are_no_finding(steps, monkeypatch):
    monkeypatch.setattr("onnxdiff.commands.trials._with_trial", lambda *_: pytest.fail("A trial seems to differ."))
    report = compare(generating(1, steps, lambda _: True), generating(0, steps), np.array([[3, 5, 2, 7, 4]]), ONES)
    assert (report.verdict, "padding" in report.trials) == ("match", True)


def test_padding_that_reaches_the_scores_of_a_token_is_a_finding():
    report = compare(generating(0, 2, lambda _: False), generating(0, 2), np.array([[3, 5, 2, 7, 4]]), ONES)
    assert {x.trial for x in report.findings} == {"padding"}


def test_scores_that_another_line_gives_on_a_trial_are_compared():
    def labels(gain):
        def forward(m, x):
            h = m.first(x)
            if len(x) > 1:
                return m.last(h * gain).argmax(-1) * 0
            return m.last(h).argmax(-1) * 0

        return forward

    assert [x.trial for x in compare(labels(1.01), labels(1.0)).findings] == ["a batch of 3"]


def test_a_window_over_frames_of_sound_is_passed():
    def attending(window):
        def forward(m, sound):
            frames = m.first(sound.reshape(1, -1, 8))
            return m.last(frames * (torch.arange(frames.shape[1]) < window)[:, None])

        return forward

    assert compare(attending(100), attending(101), X.reshape(1, 40)).verdict == "mismatch"


def test_sound_ends_in_silence():
    def energies(floor):
        return lambda m, sound: m.last(sound.reshape(1, -1, 8, 5).square().sum(-1).clamp(min=floor).log())

    sound = np.random.default_rng(0).standard_normal((1, 400), "float32")
    assert [x.trial for x in compare(energies(1e-10), energies(1e-12), sound).findings] == ["padding"]


@pytest.mark.parametrize(
    ("a", "b", "zeros"),
    [
        (lambda m, x, h: m.first(x) + m.first(2 * h), lambda m, x, h: m.first(x) + m.first(h), X * 0),
        (lambda m, x, mask: m.first(x).softmax(-1), lambda m, x, mask: (m.first(x) + mask).softmax(-1), X * 0),
        (
            lambda m, x, types: x + F.embedding(types * 0, m.first.weight),
            lambda m, x, types: x + F.embedding(types, m.first.weight),
            ONES * 0,
        ),
    ],
    ids=["a state", "a mask that is added", "token types"],
)
def test_an_input_of_zeros_gets_other_values(a, b, zeros):
    assert compare(a, b, X, zeros).verdict == "mismatch"


def test_wider_values_confirm_a_note_on_a_far_clamp_and_not_an_overflow():
    report = compare(lambda m, x: m.last(x), lambda m, x: m.last(x.clamp(max=30)))
    assert ([x.trial for x in report.findings], report.notes) == (["values times 64"], ())
    assert compare(lambda m, x: m.last(x.exp().log1p()), lambda m, x: m.last(F.softplus(x))).verdict == "match"


def test_a_slight_fault_in_a_trials_gradients_is_not_taken_for_rounding():
    def scaled_gradient(m, x):
        h = m.first(x)
        return m.last(h if len(x) == 1 else h + 0.01 * (h - h.detach()))

    [finding] = compare(scaled_gradient, plain, backward=True).findings
    assert finding.phase == "backward" and finding.trial


def test_a_trial_that_differs_and_cannot_be_recorded_is_no_match(monkeypatch):
    def refuse(*_):
        raise NotEvaluable("out of memory")

    def scaled_gradient(m, x):
        h = m.first(x)
        return m.last(h if len(x) == 1 else 2 * h - h.detach())

    monkeypatch.setattr("onnxdiff.sides.side.Side.on_trial", refuse)
    assert compare(scaled_gradient, plain, backward=True).verdict == "inconclusive"


def test_names_settle_which_of_two_like_branches_is_which():
    class Branches(nn.Module):
        def __init__(self, forward):
            super().__init__()
            self.own, self.mean, self.run = nn.Linear(8, 4), nn.Linear(8, 4), forward

        def forward(self, x):
            return self.run(self, x)

    a = Branches(lambda m, x: m.mean(x.flip(1)) + m.own(x.clone() * 1.0 * 1.0))
    b = Branches(lambda m, x: m.own(x) + m.mean(x.flip(1) * 1.0 * 1.0))
    assert onnxdiff.compare(a, b, X, sync_weights=True).verdict == "match"
    assert torch.equal(a.own.weight, b.own.weight)


def test_a_gradient_that_reaches_one_sides_weight_alone_is_no_respelling():
    def straight_through(m, x):
        return m.last(x + (m.first(x) - x).detach())

    assert compare(lambda m, x: m.last(x + (m.first(x) - x.detach())), straight_through, backward=True).findings


def test_a_trials_finding_has_a_reproducer(tmp_path):
    compare(*HIDDEN["values times 8"], reproducers=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["1"]


def test_an_id_that_only_the_port_pads_gets_a_note():
    def looking_up(**options):
        return lambda m, ids: m.last(F.embedding(ids, m.first.weight, **options))

    report = compare(looking_up(padding_idx=3), looking_up(), np.array([[1, 2, 5]]))
    assert report.verdict == "match"
    assert ["padding_idx=3" in note.message for note in report.notes] == [True]


def test_the_models_are_left_as_they_were():
    a, b = (Net(each) for each in HIDDEN["other values in the constant weights"][:2])
    assert onnxdiff.compare(a, b, X).verdict == "mismatch"
    assert not b.up.weight.any()


def test_without_trials_the_headline_says_so():
    report = compare(*HIDDEN["values times 8"], trials=False)
    assert report.verdict == "match"
    assert "on this input only" in str(report)


def test_a_clean_pair_takes_five_more_runs_and_says_what_was_tried():
    finished = []
    counting = Net(lambda m, x: finished.append(result := plain(m, x)) or result)
    onnxdiff.compare(Net(plain), counting, X, trials=False)
    usual = len(finished)
    report = onnxdiff.compare(Net(plain), counting, X)
    assert len(finished) - 2 * usual == 5
    assert report.verdict == "match"
    assert "Also tried: a batch of 3;" in str(report)


def test_other_shapes_can_be_allowed_and_other_faults_stay():
    report = compare(*HIDDEN["inputs of [1, 37, 8]"], allow="other-shapes")
    assert (report.verdict, [x.trial for x in report.notes]) == ("match", ["inputs of [1, 37, 8]"])
    assert compare(*HIDDEN["padding"], allow="other-shapes").verdict == "mismatch"


def test_what_b_refuses_is_dropped_and_what_only_a_refuses_is_a_note():
    def fixed(m, x):
        return plain(m, x).reshape(1, 5, 4)

    assert not compare(plain, fixed).notes
    report = compare(fixed, plain)
    assert report.verdict == "match"
    assert ["refuses" in note.message for note in report.notes] == [True]


def test_a_loop_that_never_ends_on_other_values_is_dropped():
    def waits(m, x):
        size = x.abs().max()
        while size > 10:
            pass
        return plain(m, x)

    report = compare(waits, waits)
    assert report.verdict == "match"
    assert "values times 8" not in report.trials


def guided(m, x):
    free, full = m.last(F.silu(m.first(x * 0.5))), m.last(F.silu(m.first(x)))
    return free + 3 * (full - free)


def guided_at_once(weight):
    def forward(m, x):
        free, full = m.last(F.silu(m.first(torch.cat([x * 0.5, x])))).chunk(2)
        return free + weight * (full - free)

    return forward


def test_models_that_batch_differently_match_unless_they_differ():
    assert compare(guided, guided_at_once(3)).verdict == "match"
    assert compare(guided, guided_at_once(3.001)).verdict == "mismatch"


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (lambda m, x: m.last(F.layer_norm(x, [8], eps=1e-5)), lambda m, x: m.last(F.layer_norm(x, [8], eps=1e-6))),
        (lambda m, x: plain(m, x + 1e-3 * (x >= 0.5)), lambda m, x: plain(m, x + 1e-3 * (x > 0.5))),
    ],
    ids=["an epsilon", "a tie in the given input"],
)
def test_trials_that_agree_do_not_clear_a_small_fault(a, b):
    assert compare(a, b, np.where(X.max() == X, np.float32(0.5), X)).verdict == "mismatch"


def test_a_harmless_part_of_a_trial_does_not_hide_the_rest():
    def filled(value, window):
        def forward(m, x, mask):
            seen = torch.arange(x.shape[1])[:, None] < window
            return (plain(m, x) * seen).masked_fill(mask[..., None] == 0, value)

        return forward

    a, b = Net(filled(0.0, 1000)), Net(filled(1.0, 16))
    assert onnxdiff.compare(a, b, (X, ONES), where="1").verdict == "mismatch"


def noisy(draw):
    return lambda m, x: m.last(m.first(x) + 0.3 * draw(x))


@pytest.mark.parametrize(
    ("draw", "verdict"),
    [
        (lambda x: x.new_empty(x.shape).normal_(), "match"),
        (torch.rand_like, "mismatch"),
        (lambda x: x.new_empty(x.shape).normal_(0, 1.1), "mismatch"),
    ],
)
def test_noise_is_judged_on_the_same_draws(draw, verdict):
    report = compare(noisy(draw), noisy(torch.randn_like))
    assert report.verdict == verdict
    assert (report.output_gaps[0].largest < 1e-5) == (verdict == "match")


def test_a_capture_keeps_its_trials_for_a_live_model_and_for_another_capture(tmp_path):
    a, b, *_ = HIDDEN["inputs of [1, 37, 8]"]
    for name, forward in (("a", a), ("b", b)):
        onnxdiff.capture(Net(forward), X, output=tmp_path / name)
    for first in (Net(a), tmp_path / "a"):
        assert [x.trial for x in onnxdiff.compare(first, tmp_path / "b").findings] == ["inputs of [1, 37, 8]"]
    assert onnxdiff.compare(Net(b), tmp_path / "b").verdict == "match"
    (tmp_path / "b/trials.safetensors").write_bytes(b"")
    with pytest.raises(OnnxdiffError, match="truncated"):
        onnxdiff.compare(Net(b), tmp_path / "b")


def test_a_golden_run_sees_a_renamed_output_and_a_weight_that_did_not_run(tmp_path):
    def named(key):
        return Net(lambda m, x: {key: plain(m, x)})

    onnxdiff.check(named("logits"), X, reference=tmp_path / "golden", update_reference=True)
    changed = named("logits")
    assert onnxdiff.check(changed, X, reference=tmp_path / "golden").verdict == "match"
    nn.init.ones_(changed.up.weight)
    for model, words in ((named("scores"), "output.logits"), (changed, "up.weight")):
        (finding,) = onnxdiff.check(model, X, reference=tmp_path / "golden").findings
        assert words in finding.message


def test_varied_inputs_stay_valid():
    boxes = np.array([[0, 1, 2.5, 3], [5, 5, 9, 6.5], [2, 7, 3, 8]], "float32")
    causal, padding, ids = np.tri(3, dtype=bool), np.array([[1, 1, 0]]), np.array([[4, 5, 1]])
    roles = [Role(), Role(), Role(), Role(rows=7, special=(1,))]
    longer = vary.resized(Inputs((boxes, causal, padding, ids)), ((9, 4), (9, 9), (1, 9), (1, 9)))
    boxes, causal, padding, ids = vary.with_other_values(longer, roles, 1).args
    assert (boxes[:, 2:] > boxes[:, :2]).all()
    assert (causal == np.tri(9)).all()
    assert (np.diff(padding) <= 0).all()
    assert ((ids == 1) == (padding == 0)).all()
    assert ids.max() < 7
    logs, empty = np.log(np.array([[0.2, 0.8], [0.6, 0.4]])), np.zeros((2, 0), "int64")
    varied = vary.with_other_values(Inputs((logs, empty)), [Role(), Role(rows=7)], 1).args
    assert np.allclose(np.exp(varied[0]).sum(1), 1)


def test_a_waived_difference_stays_waived_in_the_trials():
    def normalised(eps):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8, eps))

    assert onnxdiff.compare(normalised(1e-3), normalised(1e-5), X[0], train=True, allow="definition").verdict == "match"


def test_a_window_whose_export_differs_in_its_last_bits_is_no_finding():
    assert onnxdiff.check(Net(lambda m, x: x.flatten() * torch.hann_window(40)), X).verdict == "match"


@pytest.mark.parametrize("tied", [False, True])
def test_random_weights_leave_a_padding_row_as_training_would(tied):
    def model():
        layers = nn.Sequential(nn.Embedding(6, 8, padding_idx=2), nn.Linear(8, 6))
        if tied:
            layers[1].weight = layers[0].weight
        return layers

    a, b = model(), model()
    assert onnxdiff.compare(a, b, np.array([[1, 3, 5]]), random_weights=True).verdict == "match"
    assert b[0].weight[2].any() == tied


@pytest.mark.parametrize(
    ("batch", "width", "sizes"), [(8, 256, [3, 2, 1, 2]), (8, 32, [3, 3, 1, 3]), (1, 256, [3, 1, 1, 1])]
)
def test_large_samples_are_tried_in_twos(batch, width, sizes):
    x = np.random.default_rng(0).standard_normal((batch, width, width), "float32")
    variations = Variations(Inputs((x,)), [])
    assert [len(variations.trial(options[0]).inputs.args[0]) for options in variations.rounds()] == sizes


def test_large_samples_that_mix_only_at_another_size_are_found():
    def pooling(mixing):
        def forward(m, x):
            if x.shape[1:] not in ((64, 128, 8), (63, 127, 8)):
                raise ValueError("this refuses the first guesses at a size")
            return plain(m, x + mixing * x.mean(0) if x.shape[2] == 127 else x).mean((1, 2))

        return forward

    x = np.random.default_rng(0).standard_normal((4, 64, 128, 8), "float32")
    report = compare(pooling(0.0), pooling(1.0), x)
    assert report.verdict == "mismatch" and "inputs of [2, " in report.findings[0].trial


@pytest.mark.parametrize("by_chance", [True, False])
def test_a_slight_gap_in_the_gradients_is_followed_up_unless_the_last_bits_decide_it(by_chance):
    first_seen = {}

    def steeper(m, x):
        h = m.first(x)
        if len(x) == 3 and (torch.equal(first_seen.setdefault("x", x), x) or not by_chance):
            h = h + 0.01 * (h - h.detach())
        return m.last(h)

    assert compare(steeper, plain, backward=True).verdict == ("match" if by_chance else "mismatch")
