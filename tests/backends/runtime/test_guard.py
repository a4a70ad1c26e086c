import gc
import sys
import threading
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from helpers import (
    BOTH_TIERS,
    Branching,
    Residual,
    batch,
    gradients,
    loss_of,
    net,
    torch_state,
    true_output,
)
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from fx_inplace_fix import InplaceError, copy_on_write, diagnose, make_autograd_safe

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook")


def in_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def exposed_to_numpy():
    tensor = torch.ones(4)
    tensor.numpy()
    return tensor


def in_inference_mode(tensor):
    with torch.inference_mode():
        tensor.add_(1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(4),
        lambda: torch.ones(100, 4)[7],
        lambda: torch.from_numpy(np.ones(4, dtype="float32")),
        lambda: torch.ones(4).share_memory_(),
        exposed_to_numpy,
    ],
)
@pytest.mark.parametrize(
    "write",
    [
        lambda t: t.add_(1),
        lambda t: t[1:].add_(1),
        lambda t: t.data.add_(1),
        lambda t: t.numpy().fill(5),
        lambda t: in_thread(lambda: t.add_(1)),
        in_inference_mode,
    ],
)
def test_any_write_to_any_memory_even_after_the_block(make, write):
    factor, x = make(), torch.zeros(4, requires_grad=True)
    with copy_on_write():
        loss = (x * factor).sum()
    write(factor)
    loss.backward()
    assert torch.equal(x.grad, torch.ones(4)) and factor[1] != 1


def test_a_sparse_tensor():
    matrix, x = torch.eye(4).to_sparse(), batch(4).requires_grad_()
    with copy_on_write():
        loss = torch.sparse.mm(matrix, x).sum()
        matrix.mul_(2)
    loss.backward()
    assert torch.equal(x.grad, torch.ones(4, 4))


@pytest.mark.parametrize("context", [copy_on_write, diagnose])
@pytest.mark.parametrize("runs_backward", [True, False])
def test_an_input_is_given_back_without_a_copy(context, runs_backward):
    rows, scale = torch.ones(2, 4, 4), torch.ones(4, 4, requires_grad=True)
    address = rows.data_ptr()
    with context():
        loss = sum((row * scale).sum() for row in rows)
    if runs_backward:
        loss.backward()
    del loss
    assert not torch._C._is_cow_tensor(rows) and rows.data_ptr() == address


def test_nothing_is_copied_until_it_is_written():
    with copy_on_write():
        y = batch().requires_grad_().exp()
        assert y.grad_fn._saved_result.data_ptr() == y.data_ptr()
        node, address = y.grad_fn, y.data_ptr()
        y += 1
        assert node._saved_result.data_ptr() != address and y.data_ptr() == address


def test_a_small_view_does_not_keep_its_storage():
    table = torch.ones(1000, 4, requires_grad=True) * 1
    with copy_on_write():
        y = table[3].sin()
    assert y.grad_fn._saved_self.untyped_storage().nbytes() == 16


def test_an_op_that_grows_the_saved_tensor_that_it_writes():
    leaf = torch.ones(1, 1, requires_grad=True)
    with copy_on_write():
        result = leaf.exp()
        result.addbmm_(torch.ones(1, 2, 2), torch.ones(1, 2, 2))
    torch.testing.assert_close(result, (leaf.exp() + 2).expand(2, 2))


@pytest.mark.parametrize("context", [copy_on_write, diagnose])
def test_saved_memory_can_be_resized_later(context):
    staging, layer = torch.ones(2, 4), nn.Linear(4, 4)
    with context():
        kept = layer(staging)
        staging.resize_(3, 4).fill_(1)
        del kept
        layer(staging).sum().backward()
    assert staging.resize_(50, 4).fill_(2).sum() == 400


@pytest.mark.parametrize("cls", BOTH_TIERS)
def test_an_input_can_be_resized_after_a_step(cls):
    x = batch()
    make_autograd_safe(cls())(x).sum().backward()
    assert x.resize_(50, 4).fill_(2).sum() == 400


class WritesInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, kept):
        ctx.save_for_backward(kept)
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        ctx.saved_tensors[0].add_(1)
        return gradient, None


def test_a_backward_that_updates_a_buffer_reaches_it():
    counter = torch.zeros(4)
    with copy_on_write():
        WritesInBackward.apply(batch().requires_grad_(), counter).sum().backward()
    assert counter.tolist() == [1] * 4


def test_a_backward_that_overwrites_an_activation_sees_the_saved_values_each_time():
    seen = []

    class Scribbles(WritesInBackward):
        @staticmethod
        def backward(ctx, gradient):
            seen.append(ctx.saved_tensors[0].clone())
            return WritesInBackward.backward(ctx, gradient)

    x = batch().requires_grad_()
    with copy_on_write():
        loss = Scribbles.apply(x, x * 2).sum()
    for _ in range(3):
        loss.backward(retain_graph=True)
    torch.testing.assert_close(seen, [x * 2] * 3)


def offloaded(function, x):
    with save_on_cpu():
        return function(x)


WRAPPERS = [
    lambda function, x: checkpoint(function, x, use_reentrant=False),
    lambda function, x: checkpoint(function, x, use_reentrant=True),
    lambda f, x: checkpoint(
        lambda y: checkpoint(f, y, use_reentrant=False), x, use_reentrant=False
    ),
    offloaded,
]


def input_gradient(function, x):
    x = x.clone().requires_grad_()
    loss_of(function(x)).backward()
    return x.grad


@pytest.mark.parametrize("wrap", WRAPPERS)
class TestCheckpointingAndOffloading:
    def test_inside_the_guard(self, wrap):
        model, x = net(lambda self, x: wrap(self.inner, x).sin(), inner=Residual()), batch()
        expected = input_gradient(lambda x: true_output(model.inner, x).sin(), x)
        torch.testing.assert_close(input_gradient(make_autograd_safe(model), x), expected)

    @pytest.mark.parametrize("cls", BOTH_TIERS)
    def test_around_the_guard(self, wrap, cls):
        fixed, x = make_autograd_safe(cls()), batch()
        expected = input_gradient(lambda x: true_output(fixed, x).sin(), x)
        actual = input_gradient(lambda x: wrap(lambda y: fixed(y).sin(), x), x)
        torch.testing.assert_close(actual, expected)

    def test_a_refused_write_inside(self, wrap):
        def block(x):
            h = x.exp() * 1
            h.chunk(2, 1)[1].mul_(3)
            return h.sin()

        x = batch()
        with copy_on_write():
            actual = input_gradient(lambda x: wrap(block, x), x)
        factors = torch.tensor([1, 1, 3, 3])
        torch.testing.assert_close(actual, input_gradient(lambda x: (x.exp() * factors).sin(), x))

    def test_a_saved_row_that_is_written_after_its_neighbour(self, wrap):
        def block(x):
            table = x * 1
            first = table[0].sin()
            table[1] = 0
            table[0] = 0
            return (first + table).exp()

        x = batch()
        with saved_tensors_hooks(torch.clone, lambda copy: copy):
            expected = input_gradient(block, x)
        with copy_on_write():
            torch.testing.assert_close(input_gradient(lambda x: wrap(block, x), x), expected)

    def test_batch_norm_inside_is_no_outside_write(self, wrap):
        block = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh())
        x = batch()
        expected = input_gradient(lambda x: block(x) + block(x * 2), x)
        with copy_on_write():
            actual = input_gradient(lambda x: wrap(block, x) + wrap(block, x * 2), x)
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("wrap", WRAPPERS[:3])
@pytest.mark.parametrize("outside_writes", [False, True])
def test_recomputation_after_a_step_raises(wrap, outside_writes):
    model = net(lambda self, x: wrap(lambda y: self.a(y).tanh(), x))
    loss = make_autograd_safe(model, outside_writes=outside_writes)(batch().requires_grad_()).sum()
    with torch.no_grad():
        (model.a.bias.data if outside_writes else model.a.bias).add_(1)
    with pytest.raises(InplaceError, match="recomputation would see the new values"):
        loss.backward()


def test_a_reentrant_checkpoint_that_writes_its_input_raises():
    with copy_on_write():
        loss = checkpoint(
            lambda y: y.mul_(2).sin(), batch().requires_grad_() * 1, use_reentrant=True
        )
    with pytest.raises(InplaceError):
        loss.sum().backward()


def test_checkpointing_around_the_guard_still_frees_memory():
    fixed, calls = make_autograd_safe(Branching()), []
    fixed.a.register_forward_hook(lambda *_: calls.append(1))
    checkpoint(fixed, batch(), use_reentrant=False).sum().backward()
    assert len(calls) == 2


def test_the_users_own_hooks_still_run():
    packed = []
    with (
        saved_tensors_hooks(lambda t: (packed.append(1), t.detach())[1], lambda t: t),
        copy_on_write(),
    ):
        batch().requires_grad_().exp()
    assert packed == [1]


def test_running_statistics_that_share_memory_with_the_weight():
    def input_gradient_under(context):
        norm = nn.BatchNorm1d(4)
        norm.weight.data = norm.running_var.data
        with context:
            return input_gradient(norm, x)

    x = batch(5)
    expected = input_gradient_under(saved_tensors_hooks(torch.clone, lambda copy: copy))
    torch.testing.assert_close(input_gradient_under(copy_on_write()), expected)


def test_threads_have_guards_of_their_own():
    fixed, before, errors = make_autograd_safe(Branching()), torch_state(), []

    def work():
        x = batch()
        for _ in range(50):
            actual = gradients(loss_of(fixed(x)), fixed)
            expected = gradients(loss_of(true_output(fixed, x)), fixed)
            errors.append(max((a - b).abs().max() for a, b in zip(actual, expected)))

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(errors) == 200 and max(errors) < 1e-5 and torch_state() == before


def test_a_forwards_own_write_to_its_weights_is_repaired():
    def forward(self, x):
        self.a.weight.data.mul_(0.5)
        return self.a(x)

    model, x = net(forward), batch().requires_grad_()
    weight, fixed = model.a.weight.detach().clone(), make_autograd_safe(model)
    (fixed(x).sum() + fixed(x).sum()).backward()
    torch.testing.assert_close(x.grad, (0.75 * weight).sum(0).expand(3, 4))


def test_a_gradient_changing_hook_stays_on_the_path_of_a_partial_write():
    layer, x = nn.Linear(4, 4), batch().requires_grad_()
    layer.register_full_backward_pre_hook(lambda _, gradients: (-gradients[0],))
    with copy_on_write():
        out = layer(x)
        left, right = out.chunk(2, 1)
        left *= 3
        (out.sum() + right.sum()).backward()
    torch.testing.assert_close(layer.bias.grad, -3 * torch.tensor([3.0, 3, 2, 2]))


def test_a_stale_passed_through_view_is_an_error_with_the_choices():
    identity = nn.Identity()
    identity.register_full_backward_hook(lambda *_: None)
    with pytest.raises(InplaceError, match=r"test_guard.py:\d+.*clone"), copy_on_write():
        h = batch().requires_grad_() * 1
        passed = identity(h)
        h.mul_(2)
        passed.sum()


def test_a_written_leaf_that_the_model_keeps_has_its_history():
    def forward(self, x):
        self.kept = torch.zeros(4, requires_grad=True)
        self.kept[:2] = self.a(x).sum(0)[:2]
        return x

    fixed = make_autograd_safe(net(forward))
    fixed(batch())
    fixed.kept.sum().backward()
    assert fixed.a.bias.grad.tolist() == [3, 3, 0, 0]


def test_an_update_that_lacks_its_no_grad_is_an_error():
    weight = torch.ones(4, requires_grad=True)
    with pytest.raises(InplaceError, match="no_grad"), copy_on_write():
        weight.sum().backward()
        weight -= weight.grad


def test_torch_func_inside_the_block():
    x = torch.randn(3, 4)
    with copy_on_write():
        actual = torch.func.vmap(torch.func.grad(lambda row: row.exp().add_(1).sum()))(x)
    torch.testing.assert_close(actual, x.exp())


@pytest.mark.parametrize("cls", BOTH_TIERS)
def test_an_exception_leaves_nothing_behind(cls):
    fixed, before = make_autograd_safe(cls(), outside_writes=True), torch_state()
    with (
        pytest.raises(RuntimeError, match="shapes"),
        diagnose(),
        copy_on_write(),
        torch.device("cpu"),
    ):
        fixed(torch.ones(2, 5, requires_grad=True))
    with pytest.raises(RuntimeError, match="shapes"):
        fixed(torch.ones(2, 5))
    assert torch_state() == before


@pytest.mark.parametrize("context", [copy_on_write, diagnose])
@pytest.mark.parametrize("reentrant", [False, True])
def test_an_exception_in_a_checkpoint_leaves_nothing_behind_while_it_is_held(context, reentrant):
    def nested(x):
        return checkpoint(nn.Linear(3, 3), x, use_reentrant=reentrant)

    before = torch_state()
    with pytest.raises(RuntimeError, match="shapes") as held, context():
        checkpoint(nested, batch().requires_grad_(), use_reentrant=reentrant)
    assert torch_state() == before and held.tb is not None


@pytest.mark.slow
@pytest.mark.parametrize("context", [torch.enable_grad, copy_on_write, diagnose])
@pytest.mark.parametrize("cls", BOTH_TIERS)
def test_memory_is_flat_over_1000_steps(cls, context):
    fixed = make_autograd_safe(cls())
    optimizer = torch.optim.Adam(fixed.parameters())

    def train(steps):
        for _ in range(steps):
            fixed(batch()).chunk(2, 1)[0].sum().backward()
            optimizer.step()
        gc.collect()
        sys._clear_type_cache()  # It is bounded, but fills slowly with attribute names.
        return tracemalloc.get_traced_memory()[0], len(gc.get_objects())

    tracemalloc.start()
    try:
        with context():
            early, late = train(100), train(1000)
    finally:
        tracemalloc.stop()
    assert late[0] - early[0] < 20_000 and late[1] - early[1] < 100


@pytest.mark.parametrize("context", [torch.enable_grad, copy_on_write, diagnose])
@pytest.mark.parametrize("cls", BOTH_TIERS)
def test_a_graph_without_backward_is_freed_at_once(cls, context):
    fixed = make_autograd_safe(cls())
    gc.disable()
    try:
        with context():
            x = batch()
            memory = (
                weakref.ref(x.untyped_storage()),
                weakref.ref(fixed(x).tanh().untyped_storage()),
            )
            del x
            assert [reference() for reference in memory] == [None, None]
    finally:
        gc.enable()


def test_outside_writes_covers_running_statistics():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), batch()
    expected = torch.autograd.grad(model(x).sin().sum(), model[0].weight)
    loss = make_autograd_safe(model, outside_writes=True)(x).sin().sum()
    model[1].running_mean.zero_()
    torch.testing.assert_close(torch.autograd.grad(loss, model[0].weight), expected)


def test_a_write_to_a_meta_tensor_is_repaired():
    x = torch.ones(3, device="meta", requires_grad=True)
    with copy_on_write():
        x.tanh().mul_(2).sum().backward()
    assert x.grad.shape == x.shape
