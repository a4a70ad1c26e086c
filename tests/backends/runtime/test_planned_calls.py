"""Once a guarded call has been watched, later ones hook only the saves that get overwritten."""

import gc
import threading
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import VERSION_ERROR, Branching, batch, gradients, loss_of, net, run_python
from torch import nn
from torch.utils.checkpoint import checkpoint

from fx_inplace_fix import InplaceError, copy_on_write, make_autograd_safe
from fx_inplace_fix.backends.runtime import savers, unhooked
from fx_inplace_fix.compat.slots import CAN_HOOK_SLOTS

needs_slots = pytest.mark.skipif(not CAN_HOOK_SLOTS, reason="this torch hooks every save")


@pytest.fixture(autouse=True)
def alone(monkeypatch):
    """No thread or graph that another test has left behind decides how these calls run."""
    monkeypatch.setattr(savers, "_is_only_thread", lambda *_: True)
    gc.collect()
    unhooked._pending.clear()


def trained(model, steps=3):
    model.forward = model.forward  # A `forward` on the instance always runs guarded.
    fixed = make_autograd_safe(model)
    for _ in range(steps):
        loss_of(fixed(batch())).backward()
    return fixed


def expected_gradients(model, x):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda copy: copy):
        return gradients(loss_of(model(x)), model)


@pytest.fixture
def adoptions(monkeypatch):
    spy = mock.Mock(side_effect=unhooked._live_nodes)
    monkeypatch.setattr(unhooked, "_live_nodes", spy)
    return spy


def with_marks(self, x):
    self.kept = self.b(x).sigmoid()
    self.lost = self.a(x).sigmoid()
    self.node = self.lost.grad_fn
    self.lost += self.kept
    return self.lost


@needs_slots
def test_only_the_site_that_is_overwritten_has_hooks(adoptions):
    model, x = net(with_marks), batch()
    expected = expected_gradients(model, x)
    output = trained(model)(x)
    assert model.node._raw_saved_result.unpack_hook is not None
    slot = model.kept.grad_fn._raw_saved_result
    assert slot.unpack_hook is None and slot.data.data_ptr() == model.kept.data_ptr()
    torch.testing.assert_close(gradients(loss_of(output), model), expected)
    assert not adoptions.called


def one_of_many(self, x):
    self.results = []
    for layer in (self.a, self.b):
        x = layer(x).tanh()
        self.results.append((x.grad_fn, x.data_ptr()))
    x *= 2
    return x


def test_a_site_that_is_not_always_overwritten_is_not_copied_in_vain():
    model = net(one_of_many)
    output = trained(model)(batch())
    (first, first_address), (last, last_address) = model.results
    assert first._saved_result.data_ptr() == first_address
    assert last._saved_result.data_ptr() != last_address == output.data_ptr()


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.x * gradient


def scaled_by_numpy(y):
    y.detach().numpy()[:] *= 2


def on_a_thread(self, y):
    thread = threading.Thread(target=lambda: y.mul_(2))
    thread.start()
    thread.join()


def through_a_written_view(self, y):
    table = y + 1
    table[0].mul_(y[1])  # Its node is wrapped in a `CopySlices`.
    self.extra = table
    y.add_(1)


def kept_elsewhere(self, y):
    other = y + 1
    self.extra = other.sin()  # Neither the write nor its operands lead to this saver.
    other.add_(1)


LATE = {
    "operator": lambda self, y: y.mul_(2),
    "item": lambda self, y: y.__setitem__(0, 1.0),
    "view": lambda self, y: y[:, :2].add_(1),
    "flag": lambda self, y: F.hardtanh(y, 0.2, 0.5, inplace=True),
    "itself": lambda self, y: y.mul_(y),
    "data": lambda self, y: y.data.mul_(2),
    "numpy": lambda self, y: scaled_by_numpy(y),
    "buffer": lambda self, y: self.scale.mul_(2),
    "new data": lambda self, y: setattr(self.scale, "data", self.scale * 2),
    "weight": lambda self, y: self.b.weight.data.mul_(2),
    "written view": through_a_written_view,
    "other branch": kept_elsewhere,
    "thread": on_a_thread,
    "function": lambda self, y: (setattr(self, "extra", Square.apply(y.clone())), y.mul_(2)),
    "checkpoint": lambda self, y: (checkpoint(torch.sin, y + 1, use_reentrant=False), y.mul_(2)),
    "converted part": lambda self, y: make_autograd_safe(torch.relu_)(y),
}


def with_late_write(self, x):
    self.extra = 0
    y = (self.b(self.a(x)) * self.scale).exp()
    if self.late:
        self.late(self, y)
    z = y.sigmoid()
    if self.late:  # This one is saved after the first has been found.
        z *= 0.5
    return z + self.extra


@pytest.mark.parametrize("late", LATE.values(), ids=LATE)
def test_a_write_that_first_runs_late_is_repaired(late):
    model, x = net(with_late_write, late=None), batch()
    fixed, state = trained(model), {k: v.clone() for k, v in model.state_dict().items()}
    model.late = late
    expected = expected_gradients(model, x)
    for _ in range(5):  # It is planned, then watched again, and then planned or not.
        model.load_state_dict(state)
        torch.testing.assert_close(gradients(loss_of(fixed(x)), model), expected)


@needs_slots
def test_a_late_write_joins_the_plan(adoptions):
    model = net(with_late_write, late=None)
    fixed = trained(model)
    for step in range(10):
        model.late = LATE["operator"] if step != 5 else None
        loss_of(fixed(batch())).backward()
    assert adoptions.call_count == 1


@pytest.mark.parametrize("writer", ["next call", "no_grad call", "other model", "block"])
def test_a_later_call_can_overwrite_what_a_planned_one_saved(writer):
    def forward(self, x, is_late=False):
        if is_late:
            self.scale.mul_(2)
        return (self.a(x) * self.scale).exp()

    model, x = net(forward), batch()
    fixed, expected = trained(model), expected_gradients(model, x)
    other = make_autograd_safe(nn.ReLU(inplace=True))
    other(other(model.a(x)))
    output = fixed(x)
    loss = loss_of(output)
    if writer == "other model":
        other(output)
    elif writer == "block":
        with copy_on_write():
            output.mul_(2)
    else:
        with torch.set_grad_enabled(writer == "next call"):
            fixed(x, is_late=True)
    torch.testing.assert_close(gradients(loss, model), expected)


def test_a_late_write_does_not_hide_an_earlier_one_from_outside():
    model = net(with_late_write, late=None)
    fixed = trained(model)
    first = fixed(batch())
    first_loss = loss_of(first)
    model.scale.mul_(2)
    model.late = LATE["operator"]
    fixed(batch())
    with pytest.raises(RuntimeError, match=VERSION_ERROR):
        first_loss.backward()


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_before_backward_is_still_an_error(fused):
    model = net(with_late_write, late=None)
    fixed = trained(model)
    loss = loss_of(fixed(batch()))
    torch.optim.SGD(model.parameters(), 0.1, fused=fused).step()
    with pytest.raises(InplaceError, match="outside_writes"):
        loss.backward()


def test_a_second_derivative_goes_through_the_copy():
    def penalty(module):
        (slope,) = torch.autograd.grad(loss_of(module(x)), x, create_graph=True)
        return gradients(slope.square().sum(), model)

    model, x = Branching(), batch().requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda copy: copy):
        expected = penalty(model)
    torch.testing.assert_close(penalty(trained(model)), expected)


def test_a_dropped_model_and_graph_are_freed_at_once():
    fixed = trained(Branching())
    del fixed.forward  # It refers back to the model.
    gc.disable()
    try:
        for _ in range(3):
            output = fixed(batch())
        references = weakref.ref(fixed.a.weight), weakref.ref(output.untyped_storage())
        del fixed, output
        assert [reference() for reference in references] == [None, None]
        assert not unhooked._pending
    finally:
        gc.enable()


@pytest.mark.slow
def test_a_late_write_after_a_very_long_chain_does_not_end_the_process():
    program = """if True:
        import torch
        from fx_inplace_fix import make_autograd_safe

        class Loop(torch.nn.Linear):
            def forward(self, h, turns):
                kept = []
                while len(kept) < turns and h.sum() < 1e9:
                    kept.append(h := super().forward(h).tanh())
                return h.mul_(2) if turns > 2 else h

        model = make_autograd_safe(Loop(2, 2))
        for turns in (2, 2, 2, 60_000):
            model(torch.ones(2), turns).sum().backward()
    """
    result = run_python("-c", program)
    assert result.returncode == 0, result.stderr
