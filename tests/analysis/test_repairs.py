"""Each repair, and each of its conditions: when one fails, another repair must be chosen."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Residual, batch, checked, gradients, loss_of, net, repairs_of
from torch import nn

from fx_inplace_fix import Cause, InplaceError, Kind, analyze, make_autograd_safe
from fx_inplace_fix.backends.graph import ops

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook")


class Pass(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient + 0 * ctx.saved_tensors[0]


CASES = {}


def expects(*repairs):
    def register(forward):
        CASES[forward.__name__] = forward, sorted(repairs)
        return forward

    return register


@expects()
def harmless_writes_stay(self, x):
    h = self.a(x)
    h += x
    return h.relu_()


@expects()
def a_saver_that_backward_never_reaches(self, x):
    h = self.a(x)
    h.sin()
    return h.mul_(2)


@expects("OutOfPlace")
def no_alias_is_read(self, x):
    h = self.a(x).tanh()
    h.add_(x)
    return h


@expects("OutOfPlace")
def no_twin_means_copy_then_write(self, x):
    return self.a(x).tanh().fill_diagonal_(0)


@expects("OutOfPlace")
def the_dtype_stays(self, x):
    return self.a(x).tanh().add_(x.double())


@expects("OutOfPlace")
def the_strides_stay(self, x):
    return self.a(x).T.tanh().masked_fill_(x.T.contiguous() > 0, 0)


@expects("CopyResult")
def an_alias_is_read_afterwards(self, x):
    h = self.a(x).tanh()
    view = h.T
    h.add_(x)
    return view


@expects("CopyResult")
def the_write_is_not_recorded(self, x):
    h = self.a(x).tanh()
    with torch.no_grad():
        h.mul_(2)
    return h


@expects("CopyOperand")
def the_memory_is_the_callers(self, x):
    h = self.a(x)
    x.mul_(2)
    return h


@expects("CopyOperand")
def the_memory_is_a_buffer(self, x):
    self.scale.mul_(0.9)
    return self.a(x) * self.scale


@expects("CopyOperand")
def the_views_form_no_tree(self, x):
    h = self.a(x)
    sine, part = h.sin(), h[:1]
    return sine, part.mul_(2).as_strided((2, 4), (4, 1))


@expects("CopyOperand")
def a_row_is_cheaper_than_the_table(self, x):
    table = self.a(x)
    table[1] = table[0].sin()
    return table


@expects("CopyOperand")
def the_writer_saves_its_own_alias(self, x):
    h = self.a(x)
    h[:, :2].mul_(h[:, 2:])
    return h


@expects("WriteViaCopy")
def the_saver_writes_too(self, x):
    h = self.a(x)
    h[:, :2].tanh_()
    h[:, 2:].add_(1)
    return h


@expects("OutOfPlace")
def other_pieces_may_be_read(self, x):
    left, right = self.a(x).chunk(2, 1)
    left *= 2
    return left + right


@expects("SeparateViews")
def the_whole_is_read_after_a_piece_is_written(self, x):
    h = self.a(x)
    h.unbind(1)[2].mul_(2)
    return h


@expects("SeparateViews")
def pieces_of_an_expanded_tensor_overlap(self, x):
    first, second = self.a(x).expand(2, -1, -1).unbind()
    first.mul_(2)
    return second


@expects("SeparateViews")
def a_piece_is_read_after_the_whole_is_written(self, x):
    h = self.a(x)
    left, _ = h.split(2, dim=1)
    h.mul_(2)
    return left * 1


@expects("CopyResult")
def a_view_of_a_leaf_is_written(self, x):
    total = torch.zeros(2, 4, requires_grad=True)
    total[0].add_(self.a(x).sum(0))
    return total


@expects("ComputeThenCopy")
def out_is_resized(self, x):
    out = torch.empty(0)
    torch.add(self.a(x), 1, out=out)
    return out


@pytest.mark.parametrize("examples", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_the_expected_repair_is_chosen_and_is_right(name, examples):
    forward, expected = CASES[name]
    assert repairs_of(net(forward), *[batch()] * examples) == expected
    checked(net(forward), examples=examples)


def saver_returns_an_alias(self, x):
    h = self.a(x)
    passed = Pass.apply(h)
    result = passed * 2
    h.mul_(2)
    return result, h.T, h


def saver_holds_the_tensor_itself(self, x):
    h = self.a(x)
    with torch.no_grad():
        self.b.weight.mul_(0.9)
    return self.b(h)


def leaf_shares_memory(self, x):
    h = x * 2
    h.detach().requires_grad_()[0].add_(self.a(x)[0])
    return h + self.b(x)


def test_a_layers_own_weight_cannot_be_swapped_for_a_copy():
    model = net(saver_holds_the_tensor_itself)
    assert "no graph repair" in analyze(model).obstacle.reason
    checked(model, tier="guard")


def test_a_saver_that_returns_an_alias_gets_no_copy():
    assert "CopyOperand" not in repairs_of(net(saver_returns_an_alias))
    checked(net(saver_returns_an_alias))


def test_a_leaf_that_shares_memory_is_not_copied():
    model, x = net(leaf_shares_memory), batch()
    with torch.no_grad():
        expected = model(x)
    assert analyze(model).tier == "guard"
    torch.testing.assert_close(make_autograd_safe(model)(x), expected)


def test_one_call_site_of_a_shared_layer():
    def forward(self, x):
        h = self.a(x)
        self.relu(h)
        return h + self.relu(self.b(h).tanh())

    model = net(forward, relu=nn.ReLU(inplace=True))
    targets = [node.target for node in checked(model).graph.nodes if node.op == "call_module"]
    assert targets.count("relu") == 1 and model.relu.inplace


def test_a_hooked_layer_gets_a_twin_whose_hooks_see_the_layer():
    model, seen = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True)), []
    model[1].register_full_backward_hook(lambda layer, *_: seen.append(layer))
    checked(model)(batch()).sum().backward()
    assert seen[-1] is model[1]


def test_a_hooked_layer_whose_input_is_read_on_is_guarded():
    def forward(self, x):
        h = self.a(x)
        return self.relu(h) + h

    model, x = net(forward, relu=nn.ReLU(inplace=True)), batch()
    model.relu.register_full_backward_hook(lambda *_: None)
    assert analyze(model).tier == "guard"
    expected = gradients(loss_of(2 * model.a(x).relu()), model)
    torch.testing.assert_close(gradients(loss_of(make_autograd_safe(model)(x)), model), expected)


def test_random_ops_keep_their_kernel_off_the_cpu():
    def forward(self, x):
        return F.dropout(self.a(x).tanh(), inplace=True)

    assert "inplace: False" in analyze(net(forward)).diff()
    assert "inplace: False" not in analyze(net(forward).to("meta")).diff()


def test_an_expanded_operand_is_copied_before_it_is_expanded():
    copy = ops.copy_to_save(torch.ones(4).expand(1000, 4))
    assert copy.stride() == (0, 1) and copy.untyped_storage().nbytes() == 16


def test_a_callers_leaf_is_never_written():
    model = net(lambda self, x: self.a(x.mul_(2)))
    x = batch().requires_grad_()
    before = x.detach().clone()
    for examples in (None, x):
        (actual,) = torch.autograd.grad(make_autograd_safe(model, examples)(x).sum(), x)
        torch.testing.assert_close(actual, 2 * model.a.weight.sum(0).expand(3, 4))
        assert torch.equal(x, before)


def test_a_write_to_a_parameter_is_an_error_with_the_choices():
    model = net(lambda self, x: F.linear(x, self.a.weight.clamp_(-0.1, 0.1)))
    (hazard,) = analyze(model).hazards
    assert (hazard.kind, hazard.cause, hazard.tensor) == (Kind.LEAF, Cause.PARAMETER, "a.weight")
    with pytest.raises(InplaceError, match=r"test_repairs.py:\d+.*no_grad.*clone"):
        make_autograd_safe(model)(batch())


def test_a_write_to_a_view_from_no_grad_is_an_error_with_the_choices():
    def forward(self, x):
        h = self.a(x)
        with torch.no_grad():
            view = h[:, :2]
        return view.mul_(2), h

    assert [h.kind for h in analyze(net(forward), batch()).hazards] == [Kind.NO_GRAD_VIEW]
    with pytest.raises(InplaceError, match="take the view outside too"):
        make_autograd_safe(net(forward))(batch())


def test_the_next_calls_write_is_a_hazard():
    (hazard,) = analyze(net(the_memory_is_a_buffer)).hazards
    assert (hazard.kind, hazard.tensor) == (Kind.NEXT_CALL, "scale")


def test_a_plain_function():
    def loss(scores, target):
        error = (scores - target).exp()
        error -= 1
        return error.mean()

    scores, target = batch().requires_grad_(), batch()
    make_autograd_safe(loss)(scores, target).backward()
    torch.testing.assert_close(scores.grad, (scores - target).exp() / 12)


def test_the_diff_shows_the_repair_alone():
    report = analyze(Residual())
    changed = [line for line in report.diff().splitlines() if line[0] in "+-"]
    assert len(changed) == 5 and "target=add_]" in changed[2] and "target=add]" in changed[3]
