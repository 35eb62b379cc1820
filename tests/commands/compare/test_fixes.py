"""A fix is verified only if the finding would be gone with it."""

import paddle
import torch
from expectations import IMAGE, TOKENS, compare, function, only_finding
from kits import PADDLE, TORCH, weight


def either(in_paddle, in_torch):
    return function(lambda kit, x: (in_paddle if kit.is_paddle else in_torch)(x))


def test_an_epsilon_that_must_go_is_not_replaced_by_a_small_one():
    def by_hand(x):
        return x / paddle.sqrt((x * x).sum(-1, keepdim=True) + 1e-3)

    finding = only_finding(compare(either(by_hand, lambda x: TORCH.F.normalize(x, dim=-1)), TOKENS))
    assert finding.verified and finding.fix.startswith("Use 0 for the 0.001")


def test_a_fix_that_would_freeze_the_batch_size_is_not_verified():
    for in_torch in (lambda x: x.sin().mean(0), lambda x: x.sin().sum(0) / len(x)):
        finding = only_finding(compare(either(lambda x: x.sin().sum(0) / 5, in_torch), weight("x", 4, 3, scale=1)))
        assert not finding.verified and "size" in finding.fix


def test_a_fix_that_breaks_the_other_caller_of_a_helper_is_not_verified():
    def helper(x):
        return PADDLE.F.leaky_relu(x, 0.1)

    def in_torch(x):
        return TORCH.F.leaky_relu(TORCH.F.leaky_relu(x, 0.1).sin(), 0.2)

    finding = only_finding(compare(either(lambda x: helper(helper(x).sin()), in_torch)))
    assert not finding.verified and "negative_slope=0.2" in finding.fix and "right as it is" in finding.fix


def test_an_edit_of_the_reference_is_never_offered():
    finding = only_finding(compare(either(PADDLE.F.relu, lambda x: TORCH.F.leaky_relu(x, 0.3))))
    assert not finding.verified and "leaky_relu(x, negative_slope=0.3)" in finding.fix
    assert "reference" not in finding.fix


def test_an_argument_that_changes_nothing_is_not_blamed():
    def pool(kit, x):
        return kit.F.avg_pool2d(x, 1, 2, ceil_mode=True)

    finding = only_finding(compare(function(pool), IMAGE))
    assert "exclusive" not in finding.message and "ceil_mode" in finding.message


def test_a_product_is_not_rewritten_as_itself():
    finding = only_finding(compare(either(lambda x: paddle.sin(2 * x), lambda x: torch.cos(x * 2))))
    assert "2 * x" not in finding.fix
