"""Backward on another thread than forward, as on a GPU.

There the engine runs each node on a thread of its own. That thread gets the caller's torch function
modes and saved-tensor hooks, but no `threading.local` and none of the caller's frames.
"""

import contextlib
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import pytest
import torch
from helpers import VERSION_ERROR, Net, batch, comment_at, loss_of
from torch.autograd import Variable
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from fx_inplace_fix import Cause, InplaceError, copy_on_write, diagnose, make_autograd_safe

ENGINE = Variable._execution_engine


class ThreadedEngine:
    """Has the real engine run each backward pass on a thread of its own.

    The engine hands a pass to its thread pool once some 60 reentrant passes are open, to spare
    the stack. So this opens empty ones until it finds itself there, and then runs the real pass.
    """

    def __init__(self):
        self.caller = threading.get_ident()

    def __getattr__(self, name):
        return getattr(ENGINE, name)

    def run_backward(self, *args, **kwargs):
        outcome = Future()

        def descend(_=None):
            if threading.get_ident() == self.caller:
                with torch._C.DisableTorchFunction():
                    leaf, gradient = torch.ones((), requires_grad=True), torch.ones(())
                    leaf.register_hook(descend)
                ENGINE.run_backward((leaf,), (gradient,), False, False, (), True, True)
                return
            try:
                outcome.set_result(ENGINE.run_backward(*args, **kwargs))
            except BaseException as error:  # A thread of the pool would lose it.
                outcome.set_exception(error)

        descend()
        return outcome.result()


@pytest.fixture
def on_engine_thread(monkeypatch):
    monkeypatch.setattr(Variable, "_execution_engine", ThreadedEngine())
    return lambda work: work()


@pytest.fixture
def on_user_thread():
    """A worker that was started before any block, and so inherits nothing."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield lambda work: pool.submit(work).result()


@pytest.fixture(params=["on_engine_thread", "on_user_thread"])
def backward(request):
    """Runs backward elsewhere, and makes sure that it did."""
    run = request.getfixturevalue(request.param)

    def elsewhere(loss):
        threads = []
        loss.register_hook(lambda _: threads.append(threading.get_ident()))
        run(loss.backward)
        assert threads and threading.get_ident() not in threads

    return elsewhere


class Model(Net):
    def __init__(self, by_hand):
        super().__init__()
        self.by_hand = by_hand

    def block(self, x):
        hidden = self.a(x).tanh()  # saved
        hidden = hidden.clone() if self.by_hand else hidden
        hidden += x  # written
        return self.b(hidden).sin()


class Residual(Model):
    def forward(self, x):
        return self.block(x)


class Checkpointed(Model):
    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=False)


class Reentrant(Model):
    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=True)


class NestedCheckpoints(Model):
    def forward(self, x):
        return checkpoint(partial(Checkpointed.forward, self), x, use_reentrant=True)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, by_hand):
        ctx.by_hand = by_hand
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.neg() if ctx.by_hand else gradient.neg_(), None  # written


class BackwardWritesGradient(Model):
    def forward(self, x):
        return self.a(x) + Reverse.apply(self.b(x), self.by_hand)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, by_hand):
        ctx.by_hand = by_hand
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return gradient * (x * 2 if ctx.by_hand else x.mul_(2)), None  # written


class BackwardWritesSaved(Model):
    def forward(self, x):
        hidden = self.a(x).tanh()  # saved
        return self.b(Square.apply(hidden, self.by_hand))


MODELS = Model.__subclasses__()


def built(model_class, by_hand=False):
    torch.manual_seed(0)
    return model_class(by_hand), batch().requires_grad_()


def gradients_after(backward, model, x):
    backward(loss_of(model(x)))
    return [tensor.grad for tensor in (x, *model.parameters())]


def true_gradients(model_class):
    return gradients_after(torch.Tensor.backward, *built(model_class, by_hand=True))


def test_the_engine_thread_gets_modes_and_hooks_but_no_thread_local(on_engine_thread):
    local, seen = threading.local(), {}

    class Mode(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen["mode"] = threading.get_ident()
            return function(*args, **(kwargs or {}))

    def pack(tensor):
        seen["pack"] = threading.get_ident()
        return tensor

    def in_backward(gradient):
        seen.update(node=threading.get_ident(), local=vars(local).copy())
        with torch.enable_grad():
            leaf.sin()

    leaf, gradient, local.value = torch.ones((), requires_grad=True), torch.ones(()), 1
    leaf.register_hook(in_backward)
    with Mode(), torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        Variable._execution_engine.run_backward((leaf,), (gradient,), False, False, (), True, True)
    assert seen["mode"] == seen["pack"] == seen["node"] != threading.get_ident()
    assert seen["local"] == {}


@pytest.mark.parametrize("model_class", MODELS)
class TestEachModel:
    def test_plain_pytorch_fails_or_is_wrong(self, model_class):
        with pytest.raises((RuntimeError, AssertionError), match=f"{VERSION_ERROR}|not close"):
            actual = gradients_after(torch.Tensor.backward, *built(model_class))
            torch.testing.assert_close(actual, true_gradients(model_class))

    @pytest.mark.parametrize("always_guarded", [True, False], ids=["guard", "default tier"])
    def test_converted(self, model_class, always_guarded, backward):
        expected, (model, x) = true_gradients(model_class), built(model_class)
        if always_guarded:
            model.forward = model.forward
        fixed = make_autograd_safe(model)
        for _ in ("first call", "later call"):
            fixed.zero_grad()
            x.grad = None
            torch.testing.assert_close(gradients_after(backward, fixed, x), expected)

    def test_backward_inside_copy_on_write(self, model_class, backward):
        with copy_on_write():
            actual = gradients_after(backward, *built(model_class))
        torch.testing.assert_close(actual, true_gradients(model_class))

    def test_backward_after_copy_on_write(self, model_class, backward):
        model, x = built(model_class)
        model.forward = copy_on_write()(model.forward)
        torch.testing.assert_close(gradients_after(backward, model, x), true_gradients(model_class))

    def test_diagnose_names_the_lines(self, model_class, backward):
        try:
            with diagnose() as report:
                gradients_after(backward, *built(model_class))
        except RuntimeError as error:
            assert VERSION_ERROR in str(error)
        (hazard,) = report.hazards
        assert "written" in comment_at(hazard.written_at)
        if model_class is BackwardWritesGradient:
            assert hazard.cause is Cause.SHARED_GRADIENT
        else:
            assert "saved" in comment_at(hazard.saved_at)

    def test_diagnose_leaves_the_hand_fix_alone(self, model_class, backward):
        with diagnose() as report:
            actual = gradients_after(backward, *built(model_class, by_hand=True))
        assert report.hazards == []
        torch.testing.assert_close(actual, true_gradients(model_class))


@pytest.mark.parametrize("model_class", [Residual, Reentrant, BackwardWritesSaved])
def test_diagnose_keeps_the_error_of_plain_pytorch(model_class, backward):
    with pytest.raises(RuntimeError, match=VERSION_ERROR), diagnose():
        gradients_after(backward, *built(model_class))


@pytest.mark.parametrize("model_class", [Residual, Checkpointed, Reentrant])
def test_a_fused_step_before_backward_still_raises(model_class, backward):
    model, x = built(model_class)
    fixed = make_autograd_safe(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, fused=True)
    gradients_after(backward, fixed, x)
    loss = loss_of(fixed(x))
    optimizer.step()
    with pytest.raises(InplaceError, match=VERSION_ERROR):
        backward(loss)


def step_inside_backward(block, by_hand=False):
    """A tensor hook writes to a weight that an earlier op's node has yet to read."""
    model, x = built(Residual, by_hand=True)

    def step(_):
        if not by_hand:
            model.a.weight.data.mul_(0.5)  # written

    with block() as report:
        hidden = model.a(x)  # saved
        hidden.register_hook(step)
        loss_of(model.b(hidden)).backward()
    return x.grad, report


def test_a_hook_that_writes_on_the_engine_thread_is_repaired(on_engine_thread):
    expected, _ = step_inside_backward(contextlib.nullcontext, by_hand=True)
    torch.testing.assert_close(step_inside_backward(copy_on_write)[0], expected)


def test_a_hook_that_writes_on_the_engine_thread_is_reported(on_engine_thread):
    (hazard,) = step_inside_backward(diagnose)[1].hazards
    assert "saved" in comment_at(hazard.saved_at) and "written" in comment_at(hazard.written_at)
