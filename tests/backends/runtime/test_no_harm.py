"""Code that works in plain PyTorch works the same in every way of running it."""

import contextlib
import copy
import gc
import sys
import threading
import weakref
from itertools import accumulate

import pytest
import torch
from helpers import batch, gradients, loss_of, net, run_python, torch_state
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from fx_inplace_fix import copy_on_write, diagnose, make_autograd_safe


def guarded(model):
    fixed = make_autograd_safe(model)
    fixed._fx.specializations.clear()
    return fixed


def unchanged(model):
    return model


CONVERTED = {"converted": make_autograd_safe, "guarded": guarded}
WAYS = {name: (convert, contextlib.nullcontext) for name, convert in CONVERTED.items()} | {
    "outside_writes": (
        lambda m: make_autograd_safe(m, outside_writes=True),
        contextlib.nullcontext,
    ),
    "copy_on_write": (unchanged, copy_on_write),
    "diagnose": (unchanged, diagnose),
}


def mlp(width=8, depth=2):
    return nn.Sequential(*(f for _ in range(depth) for f in (nn.Linear(width, width), nn.Tanh())))


def peak_bytes(work):
    """The most that the allocator has handed out while `work` ran."""
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


class Adapted(nn.Linear):
    """A frozen weight in memory that cannot be resized, as loading gives, and a small adapter."""

    def __init__(self):
        super().__init__(256, 256)
        self.requires_grad_(False).weight.numpy()
        self.down, self.up = nn.Linear(256, 2), nn.Linear(2, 256)

    def forward(self, x):
        return (super().forward(x) + self.up(self.down(x))).tanh()


def lora(convert):
    model, x = convert(nn.Sequential(Adapted(), Adapted(), Adapted())), torch.randn(4, 256)
    return lambda: (model(x) + model(x)).sum().backward()


def sparse_gcn(convert):
    edges = torch.sparse_coo_tensor(torch.randint(3000, (2, 9000)), torch.rand(9000), (3000, 3000))
    model = convert(net(lambda self, x, edges: edges @ self.b((edges @ self.a(x)).relu())))
    x, edges = batch(3000), edges.coalesce()
    return lambda: model(x, edges).sum().backward()


def stepwise_lstm(convert):
    cell, inputs = convert(nn.LSTM(64, 64)), torch.randn(12, 1, 2, 64)

    def work():
        state = None
        for x in inputs:
            output, state = cell(x, state)
        output.sum().backward()

    return work


def kept_outputs(convert):
    model = convert(mlp(128))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def work():
        kept = []
        for _ in range(6):
            kept.append(model(torch.randn(2, 128)).sum())
            kept[-1].backward(retain_graph=True)
            optimizer.step()
            optimizer.zero_grad()

    return work


def rollout_buffer(convert):
    model, rows = convert(mlp()), torch.zeros(100_000, 8)

    def work():
        for row in range(5):
            rows[row + 1] = model(rows[row : row + 1]).detach()[0]

    return work


@pytest.mark.parametrize("way", CONVERTED)
@pytest.mark.parametrize("case", [lora, sparse_gcn, stepwise_lstm, kept_outputs, rollout_buffer])
def test_a_healthy_model_takes_the_same_memory(case, way):
    torch.manual_seed(0)
    plain = peak_bytes(case(unchanged))
    torch.manual_seed(0)
    assert peak_bytes(case(CONVERTED[way])) <= 1.02 * plain


@pytest.mark.parametrize("context", [copy_on_write, diagnose])
@pytest.mark.parametrize("case", [lora, sparse_gcn, stepwise_lstm])
def test_a_healthy_step_in_a_block_takes_the_same_memory(case, context):
    work = case(unchanged)
    work()
    assert peak_bytes(context()(work)) <= 1.02 * peak_bytes(work)


@pytest.mark.parametrize("way", WAYS)
def test_a_healthy_step_compares_no_values(way):
    convert, context = WAYS[way]
    model = convert(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(inplace=True)))
    with torch.profiler.profile() as profile, context():
        for _ in range(2):
            model(batch()).sum().backward()
    assert not {"aten::equal", "aten::is_nonzero"} & {event.key for event in profile.key_averages()}


def test_outside_writes_copies_a_weight_once_for_many_calls():
    layer = make_autograd_safe(nn.Linear(256, 256), outside_writes=True)

    def work():
        x = torch.randn(1, 256, requires_grad=True)
        for _ in range(10):
            x = layer(x)

    assert peak_bytes(work) < 1.5 * layer.weight.nbytes


def test_a_frozen_weight_gets_no_copy_and_keeps_the_version_check():
    weight, x = nn.Parameter(torch.ones(4), requires_grad=False), batch().requires_grad_()
    with copy_on_write():
        loss = (x * weight).sum()
    weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_write_beside_a_saved_row_copies_nothing():
    with copy_on_write():
        table = torch.ones(3, 4, requires_grad=True) * 1
        y = table[0].sin()
        table[1] = 5
        assert y.grad_fn._saved_self.data_ptr() == table.data_ptr()


class Fused(torch.autograd.Function):
    """Keeps the weight's gradient beside it, or else steps the weight at once."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        result = gradient @ weight.t()
        getattr(weight, "main_grad", weight.data).sub_(x.t() @ gradient)
        return result, None


fused = Fused.apply  # A stored alias goes past any patch of `apply`.


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("has_main_grad", [False, True], ids=["update", "main_grad"])
def test_a_function_gets_its_own_parameter_back(way, has_main_grad):
    def outcome(convert, context):
        torch.manual_seed(0)
        model = net(lambda self, x: fused(self.a(x), self.b.weight))
        if has_main_grad:
            model.b.weight.main_grad = torch.zeros(4, 4)
        fixed = convert(model)
        for _ in range(2):
            with context():
                fixed(batch()).sum().backward()
        return model.b.weight, vars(model.b.weight), model.a.weight.grad

    torch.testing.assert_close(outcome(*WAYS[way]), outcome(unchanged, contextlib.nullcontext))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("reentrant", [False, True], ids=["non-reentrant", "reentrant"])
def test_a_logging_average_in_a_checkpoint(way, reentrant):
    def block(self, x):
        h = self.a(x).tanh()
        self.scale.copy_(0.9 * self.scale + h.detach().mean(0))
        return h.sin()

    def outcome(convert, context):
        torch.manual_seed(0)
        model = net(lambda self, x: checkpoint(block, self, x, use_reentrant=reentrant))
        with context() as report:
            convert(model)(batch().requires_grad_()).sum().backward()
        assert not (report and report.hazards)
        return model.scale, model.a.weight.grad

    torch.testing.assert_close(outcome(*WAYS[way]), outcome(unchanged, contextlib.nullcontext))


@pytest.mark.parametrize("way", CONVERTED)
def test_a_teacher_that_is_averaged_before_backward(way):
    student, teacher, x = mlp(), mlp(), torch.randn(3, 8)
    expected = torch.autograd.grad((student(x) - teacher(x)).square().sum(), student[0].weight)
    loss = (CONVERTED[way](student)(x) - CONVERTED[way](teacher)(x)).square().sum()
    for old, new in zip(teacher.parameters(), student.parameters()):
        old.data.lerp_(new.data, 0.1)
    loss.backward()
    torch.testing.assert_close(student[0].weight.grad, expected[0])


@pytest.mark.parametrize("way", ["converted", "guarded", "copy_on_write", "diagnose"])
def test_a_weight_that_is_freed_and_refilled_for_backward(way):
    def forward(self, x):
        weight, output = self.a.weight, self.a(x).tanh()
        values = weight.detach().clone()
        weight.untyped_storage().resize_(0)

        def refill(_):
            weight.untyped_storage().resize_(values.nbytes)
            weight.data.copy_(values)

        output.register_hook(refill)
        return output

    convert, context = WAYS[way]
    model, x = net(forward), batch().requires_grad_()
    expected = torch.autograd.grad(model.a(x).tanh().sum(), x)
    with context():
        torch.testing.assert_close(torch.autograd.grad(convert(model)(x).sum(), x), expected)


@pytest.mark.parametrize("way", WAYS)
def test_memory_stays_where_it_is_and_can_be_resized(way):
    convert, context = WAYS[way]
    model, x = convert(mlp()), torch.randn(4, 8)
    addresses = x.data_ptr(), model[2].weight.data_ptr()
    with context():
        kept = model(x)
    with torch.no_grad():
        model[2].weight.add_(1)
    assert (x.add_(1).data_ptr(), model[2].weight.data_ptr()) == addresses
    assert x.resize_(16, 8).fill_(1).sum() == 128 and kept.requires_grad


def test_offloading_hooks_still_free_the_activations():
    def pack(tensor):
        memories.append(weakref.ref(tensor.untyped_storage()))
        shelf.append(tensor.detach().clone())
        return len(shelf) - 1

    shelf, memories, x = [], [], batch().requires_grad_()
    with saved_tensors_hooks(pack, shelf.__getitem__):
        loss = guarded(net(lambda self, x: x.exp().sum()))(x)
    assert [memory() for memory in memories] == [None]
    loss.backward()
    torch.testing.assert_close(x.grad, x.exp())


@pytest.mark.parametrize("way", WAYS)
def test_a_hooked_part_whose_forward_is_generated_code(way):
    convert, context = WAYS[way]
    model, x = nn.Sequential(torch.fx.symbolic_trace(mlp())), torch.randn(2, 8)
    model[0].register_forward_hook(lambda *_: None)
    with context():
        output = convert(model)(x)
    torch.testing.assert_close(output, model(x))


@pytest.mark.parametrize("way", CONVERTED)
def test_threads_share_one_lstm(way):
    model, x = nn.Sequential(nn.LSTM(16, 16)), torch.randn(2, 3, 16)
    fixed, expected, results = CONVERTED[way](model), model(x)[0], []
    threads = [
        threading.Thread(target=lambda: results.extend(fixed(x)[0] for _ in range(40)))
        for _ in range(3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.testing.assert_close(results, [expected] * 120)


@pytest.mark.parametrize("context", [copy_on_write, diagnose])
def test_a_thread_that_outlives_the_block_keeps_no_patch(context):
    def later():
        started.set()
        ended.wait()
        slopes.append(torch.func.grad(torch.sin)(torch.zeros(())))

    before, started, ended, slopes = torch_state(), threading.Event(), threading.Event(), []
    with context():
        thread = threading.Thread(target=later)
        thread.start()
        started.wait()
    after = torch_state()
    ended.set()
    thread.join()
    assert after == before and slopes == [1]


@pytest.mark.parametrize(
    "convert",
    [make_autograd_safe, lambda m: copy.copy(guarded(m)), lambda m: make_autograd_safe(m.forward)],
    ids=["converted", "copied", "function"],
)
def test_a_dropped_model_frees_its_weights_at_once(convert):
    gc.collect()
    gc.disable()
    try:
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.ReLU(inplace=True))
        fixed, weight = convert(model), weakref.ref(model[0].weight)
        for _ in range(2):
            fixed(batch()).sum().backward()
        del model, fixed
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.slow
def test_a_very_deep_graph_can_be_freed():
    program = """if True:
        import contextlib, torch
        from fx_inplace_fix import diagnose, make_autograd_safe
        layer = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh())
        for model, block in (layer, diagnose), (make_autograd_safe(layer), contextlib.nullcontext):
            h = torch.ones(2)
            with block():
                for _ in range(40_000):
                    h = model(h)
                h.sum().backward()
            del h
    """
    assert run_python("-c", program).returncode == 0


@pytest.mark.parametrize("way", WAYS)
def test_a_forward_may_forbid_hooks(way):
    def forward(self, x):
        with torch.autograd.graph.disable_saved_tensors_hooks("none here"):
            with pytest.raises(RuntimeError, match="none here"):
                torch.autograd.graph.save_on_cpu().__enter__()
            return self.a(x).sin()

    (convert, context), model, x = WAYS[way], net(forward), batch()
    expected, fixed = gradients(loss_of(model(x)), model), convert(model)
    for _ in range(3):
        with context():
            torch.testing.assert_close(gradients(loss_of(fixed(x)), model), expected)


class Interrupter:
    """Raises `KeyboardInterrupt` as the n-th function starts or returns, where a signal can."""

    def __init__(self, events):
        self.events = events

    def __call__(self, frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename != __file__:
            self.events -= 1
            if self.events == 0:
                raise KeyboardInterrupt


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("way", ["guarded", "outside_writes", "copy_on_write", "diagnose"])
def test_an_interrupt_at_any_moment_leaves_nothing_behind(way):
    convert, context = WAYS[way]
    model = convert(net(lambda self, x: torch.nn.functional.relu(self.a(x), inplace=True)))

    def is_interrupted(events):
        interrupter = Interrupter(events)
        with contextlib.suppress(KeyboardInterrupt):
            try:
                sys.setprofile(interrupter)
                with context():
                    model(x).sum().backward()
            finally:
                sys.setprofile(None)
        return interrupter.events <= 0

    x, before = batch(), torch_state()
    is_interrupted(10**9)
    events = 1
    while is_interrupted(events):
        assert torch_state() == before, f"after {events} events"
        events += 7 if way == "diagnose" else 1  # Its log makes thousands of calls.
    assert events > 100
