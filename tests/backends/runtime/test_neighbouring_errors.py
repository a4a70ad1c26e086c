"""The other in-place errors: each is repaired, or gets its line and the choices."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import batch, comment_at, gradients, loss_of, needs_torchscript, net
from torch.autograd.graph import saved_tensors_hooks

from fx_inplace_fix import Cause, InplaceError, copy_on_write, diagnose, make_autograd_safe

pytestmark = pytest.mark.filterwarnings("ignore")


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        gradient.view(-1).neg_()  # written
        return gradient


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors[0].mul_(2 * gradient)  # written


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factors):
        ctx.kept = {"factors": factors}
        return x * factors

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.kept["factors"], None


class Halve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.mul_(0.5))
        return x, x * 3

    @staticmethod
    def backward(ctx, first, second):
        return 0.5 * first + 1.5 * second


def shared_gradient(self, x, by_hand):
    h = self.b(x)
    return (self.a(x) + (2 * h.detach() - h if by_hand else Reverse.apply(h))).tanh()


def saved_input(self, x, by_hand):
    h = self.a(x).exp()
    return h.square() if by_hand else Square.apply(h)


def kept_on_ctx(self, x, by_hand):
    result = Scale.apply(self.a(x), self.scale.clone() if by_hand else self.scale)
    self.scale.mul_(0.5)  # written
    return result


def dirty_view(self, x, by_hand):
    h = self.a(x)
    if by_hand:
        return h.view(-1) / 2, h.view(-1) * 1.5, h / 2
    return *Halve.apply(h.view(-1)), h  # written


def sparse_values(self, x, by_hand):
    values = self.a.bias[:3] * 2
    edges = torch.sparse_coo_tensor([[0, 1, 2], [1, 2, 0]], values.clone() if by_hand else values)
    result = torch.sparse.mm(edges, self.b(x))
    values *= 0.5  # written
    return result, values


def own_transpose(self, x, by_hand):
    h = self.a(x)[:2].reshape(2, 2, 2).clone()
    h[1] = h[1].T.clone() if by_hand else h[1].T  # written
    return h


def saved_inference_tensor(self, x, by_hand):
    with torch.inference_mode(not by_hand):
        table = torch.arange(4.0).cos()  # written
    return self.a(x) * table


def written_inference_tensor(self, x, by_hand):
    with torch.inference_mode(not by_hand):
        cache, count = torch.zeros(3, 4), torch.zeros(())  # written
    cache[:2] = self.a(x)[:2]
    count += 1
    return cache.sin() + count


def kept_on_ctx_and_written_by_a_thread(self, x, by_hand):
    result = Scale.apply(self.a(x), self.scale.clone() if by_hand else self.scale)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(self.scale.mul_, 0.5)
    return result


def through_numpy(self, x, by_hand):
    h = self.a(x).exp()
    h = h.clone() if by_hand else h
    np.negative(h.detach().numpy(), out=h.detach().numpy())
    return h


REPAIRED = {
    shared_gradient: Cause.SHARED_GRADIENT,
    saved_input: Cause.BACKWARD_WRITE,
    kept_on_ctx: Cause.STATE_UPDATE,
    dirty_view: Cause.PASSED_THROUGH,
    sparse_values: Cause.INPLACE_OP,
    own_transpose: Cause.OVERLAP,
    saved_inference_tensor: Cause.INFERENCE_TENSOR,
    written_inference_tensor: Cause.INFERENCE_TENSOR,
}


def three_steps(forward, by_hand, convert=lambda model: model, context=contextlib.nullcontext):
    torch.manual_seed(0)
    model, seen = convert(net(lambda self, x: forward(self, x, by_hand))), []
    for _ in range(3):
        with context():
            output = model(batch())
            seen += output, gradients(loss_of(output), model)
    return seen


@pytest.mark.parametrize("forward", [*REPAIRED, through_numpy, kept_on_ctx_and_written_by_a_thread])
def test_is_repaired(forward):
    expected = three_steps(forward, True)
    torch.testing.assert_close(three_steps(forward, False, make_autograd_safe), expected)
    torch.testing.assert_close(three_steps(forward, False, context=copy_on_write), expected)


@pytest.mark.parametrize("forward", REPAIRED)
def test_diagnose_names_the_line(forward):
    with contextlib.suppress(RuntimeError), diagnose() as report:
        three_steps(forward, False)
    assert all("written" in comment_at(hazard.written_at) for hazard in report.hazards)
    assert REPAIRED[forward] in [hazard.cause for hazard in report.hazards]


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: Reverse.apply(self.a(x)).tanh(),
        lambda self, x: Reverse.apply(self.a(x)),
        lambda self, x: Square.apply(self.a(x)).tanh(),
        lambda self, x: torch.cat([Reverse.apply(self.a(x)), self.b(x)]).tanh(),
    ],
    ids=["own gradient", "caller's gradient", "own input", "piece of a gradient"],
)
def test_a_backward_that_writes_what_it_owns_is_healthy(forward):
    model, x = net(forward), batch()

    def step(call):
        output = call(x)
        return torch.autograd.grad(output, model.a.weight, torch.ones_like(output))

    expected = step(model)
    with diagnose() as report:
        torch.testing.assert_close(step(model), expected)
    torch.testing.assert_close(step(make_autograd_safe(model)), expected)
    assert report.hazards == []


def expanded(self, x):
    h = (self.a.bias * 2).expand(3, 4)
    h += x  # written
    return h


def under_vmap(self, x):
    def fill(row):
        result = torch.zeros(4)
        result[0] = row[0]  # written
        return result

    return torch.vmap(fill)(self.a(x))


def gate(h):
    value, switch = h.chunk(2, 1)
    switch.add_(1.0)
    return value * switch


def scripted(self, x):
    return torch.jit.script(gate)(self.a(x))  # written


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (expanded, Cause.EXPANDED),
        (under_vmap, Cause.TRANSFORM),
        pytest.param(scripted, Cause.TORCHSCRIPT, marks=needs_torchscript),
    ],
)
def test_what_has_no_repair_gets_its_line_and_the_remedy(forward, cause):
    with pytest.raises(RuntimeError), diagnose() as report:
        net(forward)(batch())
    (hazard,) = report.hazards
    assert hazard.cause is cause and "written" in comment_at(hazard.written_at)
    with pytest.raises(RuntimeError, match=f"(?s){hazard.written_at}.*help"):
        make_autograd_safe(net(forward))(batch())


def descend(weight, slope=None):
    if slope is None:
        (slope,) = torch.autograd.grad(weight.square().sum(), weight)
    weight -= 0.1 * slope


def test_a_lost_update_is_an_error_with_the_choices():
    weight = torch.ones(2, requires_grad=True)
    with pytest.raises(InplaceError, match="no_grad"), copy_on_write():
        descend(weight)
    with pytest.raises(InplaceError, match="no_grad"):
        make_autograd_safe(descend)(weight)
    with pytest.raises(InplaceError, match="no_grad"):
        for _ in range(2):
            with copy_on_write():
                descend(weight, torch.ones(2))
    assert weight.tolist() == [1, 1]


def test_a_model_may_work_on_the_same_leaf_again_and_again():
    fixed, x = make_autograd_safe(net(lambda self, x: self.a(x.relu_()))), batch().requires_grad_()
    expected = torch.autograd.grad(fixed.a(x.relu()).sum(), x)
    for _ in range(3):
        torch.testing.assert_close(torch.autograd.grad(fixed(x).sum(), x), expected)


def steps_in_gradient_hooks(context):
    torch.manual_seed(0)
    model = net(lambda self, x: self.b(self.a(x).tanh()))

    def step(weight):
        torch.optim.SGD([weight], lr=0.1).step()  # written
        weight.grad = None

    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(step)
    with context():
        for loss in [model(batch()).sum() for _ in range(2)]:
            loss.backward()
    return list(model.parameters())


def test_a_step_in_a_gradient_hook():
    expected = steps_in_gradient_hooks(lambda: saved_tensors_hooks(torch.clone, lambda t: t))
    torch.testing.assert_close(steps_in_gradient_hooks(copy_on_write), expected)
    with pytest.raises(RuntimeError), diagnose() as report:
        steps_in_gradient_hooks(contextlib.nullcontext)
    (hazard,) = report.hazards
    assert hazard.cause is Cause.OPTIMIZER_STEP and "written" in comment_at(hazard.written_at)
