import threading

import pytest
import torch
import torch.nn.functional as F
from helpers import BOTH_TIERS, VERSION_ERROR, Residual, batch, comment_at, net, torch_state
from torch import nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

from fx_inplace_fix import Cause, Kind, analyze, diagnose, make_autograd_safe
from fx_inplace_fix.examine.diagnosis import diagnosis


def only_hazard(report):
    (hazard,) = report.hazards
    assert "written" in comment_at(hazard.written_at)
    assert hazard.saver is None or "saved" in comment_at(hazard.saved_at)
    return hazard


def test_the_error_is_still_raised_and_has_both_lines():
    with pytest.raises(RuntimeError, match=VERSION_ERROR) as error, diagnose() as report:
        Residual()(batch()).sum().backward()
    hazard = only_hazard(report)
    assert str(hazard.saved_at) in str(error.value) and str(hazard.written_at) in str(error.value)


def test_backward_after_the_block_raises_too():
    with diagnose() as report:
        loss = Residual()(batch()).sum()
    with pytest.raises(RuntimeError, match=f"(?s){VERSION_ERROR}.*written by add_"):
        loss.backward()
    assert report.hazards == []  # A report is a value once its block has ended.
    assert not report.complete and "No hazards found" not in str(report)


def test_a_block_that_fails_gets_no_all_clear():
    with pytest.raises(ZeroDivisionError), diagnose() as report:
        batch().requires_grad_().sum().backward()
        _ = 1 / 0
    assert not report.complete and "No hazards found" not in str(report)


def test_all_hazards_of_a_step_are_listed_and_merged_by_line():
    model = nn.Sequential(Residual(), Residual(), nn.Tanh(), nn.ReLU(inplace=True))
    with pytest.raises(RuntimeError), diagnose() as report:
        model(batch()).sum().backward()
    assert [(h.tensor, h.count) for h in report.hazards] == [
        ("output of model.2", 1),
        ("result of tanh in model.1", 2),
    ]


def test_instance_norm_with_running_statistics_is_healthy():
    model = nn.InstanceNorm1d(3, affine=True, track_running_stats=True)
    with diagnose() as report:
        model(torch.randn(2, 3, 4)).sum().backward()
    assert report.hazards == []


@pytest.mark.parametrize("name", ["batch_norm", "instance_norm"])
@pytest.mark.parametrize("home", [torch, torch.ops.aten])
def test_a_native_norm_with_running_statistics_is_healthy(home, name):
    x, statistics = torch.randn(2, 3, 4, requires_grad=True), (torch.zeros(3), torch.ones(3))
    with diagnose() as report:
        getattr(home, name)(x, None, None, *statistics, True, 0.1, 1e-5, False).sum().backward()
    assert report.hazards == []


def test_two_backward_passes_through_an_lstm_are_healthy():
    with diagnose() as report:
        output, _ = nn.LSTM(4, 4, num_layers=2)(batch())
        output.sum().backward(retain_graph=True)
        output.square().sum().backward()
    assert report.hazards == []


def test_healthy_code_gets_no_report_and_the_same_gradients():
    model, x = (
        nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.RReLU(), nn.GRUCell(4, 4)),
        batch(),
    )

    def gradients():
        torch.manual_seed(0)
        unreached = model(x).exp()
        unreached.add_(1)
        return torch.autograd.grad((model(x) * model(x)).sum(), list(model.parameters()))

    with diagnose() as report:
        actual = gradients()
    assert report.hazards == []
    torch.testing.assert_close(actual, gradients())


def fused_step(layer, x):
    loss = layer(x).sum()  # saved
    loss.backward(retain_graph=True)
    torch.optim.Adam(layer.parameters(), fused=True).step()  # written
    return loss


def data_write(layer, x):
    out = layer(x).exp()  # saved
    out.data.mul_(2)  # written
    return out.sum()


def data_assignment(layer, x):
    out = x * layer.bias  # saved
    layer.bias.data = layer.bias.data * 2  # written
    return out.sum()


def statistics(layer, x):
    norm = nn.BatchNorm1d(4).eval()
    out = norm(x)  # saved
    norm.train()(x)  # written
    return out.sum()


def offloaded(layer, x):
    with save_on_cpu():
        out = layer(x).exp()  # saved
    out.mul_(2)  # written
    return out.sum()


def checkpointed(layer, x):
    def block(x):
        out = layer(x).exp()  # saved
        out.mul_(2)  # written
        return out.sin()

    return checkpoint(block, x, use_reentrant=False).sum()


def step_before_recomputation(layer, x):
    out = checkpoint(lambda x: layer(x).sin(), x, use_reentrant=False)  # saved
    with torch.no_grad():
        layer.bias.add_(1)  # written
    return out.sum()


def other_thread(layer, x):
    out = layer(x).exp()  # saved
    thread = threading.Thread(target=lambda: out.data.mul_(2))  # written
    thread.start()
    thread.join()
    return out.sum()


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (fused_step, Cause.OPTIMIZER_STEP),
        (data_write, Cause.DATA_WRITE),
        (data_assignment, Cause.OPTIMIZER_STEP),
        (statistics, Cause.RUNNING_STATISTICS),
        (offloaded, Cause.INPLACE_OP),
        (checkpointed, Cause.INPLACE_OP),
        (step_before_recomputation, Cause.OPTIMIZER_STEP),
        (other_thread, Cause.THREAD),
    ],
)
def test_what_pytorch_misses_is_reported_and_not_repaired(forward, cause):
    def gradient():
        torch.manual_seed(0)
        x = batch().requires_grad_()
        forward(nn.Linear(4, 4), x).backward()
        return x.grad

    before = torch_state()
    with diagnose() as report:
        observed = gradient()
    hazard = only_hazard(report)
    assert (hazard.kind, hazard.cause) == (Kind.UNSEEN_WRITE, cause)
    assert torch.equal(observed, gradient()) and torch_state() == before


def test_a_write_through_numpy_has_no_line():
    factor, x = torch.ones(4), batch().requires_grad_()
    array = factor.numpy()
    with diagnose() as report:
        loss = (x * factor).sum()
        array[0] = 5
        loss.backward()
    (hazard,) = report.hazards
    assert (hazard.cause, hazard.written_at) == (Cause.UNKNOWN_WRITER, None)


def test_a_collective(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        gathered, x = torch.ones(4), batch().requires_grad_()
        with diagnose() as report:
            loss = (x * gathered).sum()  # saved
            torch.distributed.all_gather([gathered], torch.zeros(4))  # written
            try:  # Some releases raise the version in a collective, and some do not.
                loss.backward()
            except RuntimeError as error:
                assert VERSION_ERROR in str(error)
    finally:
        torch.distributed.destroy_process_group()
    assert only_hazard(report).cause is Cause.COLLECTIVE


def test_a_stale_piece_is_blamed_on_the_write():
    with pytest.raises(RuntimeError, match="written by mul_"), diagnose() as report:
        h = batch().requires_grad_() * 1
        left, _ = h.chunk(2, 1)
        h.mul_(2)  # written
        left.sum()
    assert only_hazard(report).kind is Kind.SPLIT_OUTPUT


def test_a_stale_piece_is_reported_where_the_run_keeps_going():
    x = batch().requires_grad_()
    with diagnosis(keep_going=True) as report:
        h = x * 2
        columns = h.unbind(1)
        h.mul_(0.5)  # written
        columns[2].sum().backward()
    assert only_hazard(report).kind is Kind.SPLIT_OUTPUT and x.grad.tolist() == [[0, 0, 1, 0]] * 3


def test_a_function_that_marks_a_leaf_dirty():
    class Doubles(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x)
            return x.mul_(2)

    def forward(x):
        return Doubles.apply(x) * x.sum().tolist()  # written

    with pytest.raises(RuntimeError, match="written by Doubles"), diagnose() as report:
        forward(batch().requires_grad_())
    assert only_hazard(report).kind is Kind.LEAF
    assert only_hazard(analyze(forward, batch().requires_grad_())).kind is Kind.LEAF


def test_indices_that_were_overwritten_do_not_reach_a_kernel():
    indices = torch.tensor([0, 1])
    with pytest.raises(RuntimeError, match=VERSION_ERROR), diagnose():
        out = F.embedding_bag(indices, batch().requires_grad_(), torch.tensor([0]))
        indices.fill_(10**9)
        out.sum().backward()


def test_a_line_in_a_package_comes_with_the_users_own():
    from torchvision.models import densenet

    model = densenet.DenseNet(4, (1,), 4)
    model.features.register_full_backward_hook(lambda *_: None)
    with pytest.raises(RuntimeError), diagnose() as report:
        model(torch.randn(2, 3, 16, 16))  # called
    place = report.hazards[0].written_at
    assert place.file.endswith("densenet.py") and "called" in comment_at(place.caller)


@pytest.mark.parametrize("cls", BOTH_TIERS)
def test_a_converted_model_shows_only_what_is_left(cls):
    fixed = make_autograd_safe(cls())
    optimizer = torch.optim.SGD(fixed.parameters(), lr=0.1)
    with pytest.raises(RuntimeError, match="written by"), diagnose() as report:
        loss = fixed(batch().requires_grad_()).sum()
        loss.backward(retain_graph=True)
        assert report.hazards == []
        optimizer.step()  # stepped
        loss.backward()
    place = report.hazards[0].written_at
    assert "stepped" in comment_at(place) and place.inside.file.endswith("sgd.py")


CALLS = 0


def test_analyze_runs_untraceable_code_and_leaves_no_mark():
    def forward(self, x, cache):
        global CALLS
        CALLS += 1
        self.history.append(x)
        cache["seen"] += 1
        x += torch.rand(4)
        h = self.norm(self.lazy(x)).tanh()  # saved
        h *= 2  # written
        return h

    model = net(forward, history=[], norm=nn.BatchNorm1d(4), lazy=nn.LazyLinear(4))
    x, cache = batch(), {"seen": 0}
    before = x.clone(), model.norm.running_mean.clone(), torch.get_rng_state()
    report = analyze(model, (x, cache))
    only_hazard(report)
    assert "h = h * 2" in report.patch()
    torch.testing.assert_close((x, model.norm.running_mean, torch.get_rng_state()), before)
    assert (CALLS, model.history, cache, type(model.lazy)) == (0, [], {"seen": 0}, nn.LazyLinear)
    assert model.norm.weight.grad is None and model.lazy.has_uninitialized_params()


def test_analyze_lists_every_refused_write_of_untraceable_code():
    def forward(self, x):
        left, right = self.a(x).chunk(2, 1)
        left *= x.sum().tolist()
        total = torch.zeros((), requires_grad=True)
        total += (left * right).sum()
        return total

    kinds = [hazard.kind for hazard in analyze(net(forward), batch()).hazards]
    assert kinds == [Kind.SPLIT_OUTPUT, Kind.LEAF]
