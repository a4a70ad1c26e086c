"""Edits of training loops, tried on loops as people write them.

The oracle for a safe edit is the unedited script, with every saved tensor cloned at once.
"""

import contextlib
import runpy
import textwrap

import pytest
import torch

from fx_inplace_fix.backends.source.fixes import CannotPatch, edited
from fx_inplace_fix.backends.source.loops import fix_loop
from fx_inplace_fix.backends.source.source import Sources
from fx_inplace_fix.examine.diagnosis import diagnosis

SETUP = """\
import torch
from torch import nn
torch.manual_seed(0)
def net(): return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
def sgd(*models): return torch.optim.SGD([p for m in models for p in m.parameters()], 0.1)
G, D, E, cell = net(), net(), net(), nn.GRUCell(4, 4)
opt_g, opt_d, opt_e, opt = sgd(G), sgd(D), sgd(E), sgd(cell)
data = torch.randn(4, 3, 4)
"""


def weights_after(path):
    variables = runpy.run_path(str(path))
    return [variables[name].state_dict() for name in ("G", "D", "E", "cell")]


class Script:
    """A loop in a file, with the hazards of one run of it."""

    def __init__(self, folder, loop, convert=str):
        self.path = folder / "train.py"
        self.text = convert(SETUP + textwrap.dedent(loop).lstrip("\n"))
        self.path.write_bytes(self.text.encode())
        with contextlib.suppress(RuntimeError), diagnosis(keep_going=True) as report:
            weights_after(self.path)
        self.hazards = report.hazards
        assert self.hazards

    def mend(self):
        """Writes the edited script beside this one, and returns whether all edits are safe."""
        fixes = [fix_loop(hazard, self.hazards, Sources()) for hazard in self.hazards]
        self.edits = [edit for fix in fixes for edit in fix.edits]
        self.after = edited(self.text, self.edits)
        self.mended = self.path.with_name("mended.py")
        self.mended.write_bytes(self.after.encode())
        return all(fix.is_safe for fix in fixes)

    def added(self):
        """The lines that the edits write, without their indentation."""
        touched = {line.strip() for edit in self.edits for line in edit.text.splitlines()}
        old = set(map(str.strip, self.text.splitlines()))
        lines = map(str.strip, self.after.splitlines())
        return {line for line in lines if line in touched or line not in old}

    def weights_at_old_values(self):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
            return weights_after(self.path)


GAN = """
for x in data:
    score = D(G(x)).mean()
    opt_d.zero_grad()
    (score - D(x).mean()).backward(retain_graph=True)
    opt_d.step()  # the critic
    opt_g.zero_grad()
    (-score).backward()
    opt_g.step()
"""
SAFE = {
    "gan": GAN,
    "zero_grad of the modules, at the top": """
        for x in data:
            D.zero_grad(); G.zero_grad()
            fake = G(x)
            d_loss, g_loss = D(fake.detach()).mean(), -D(fake).mean()
            d_loss.backward()
            opt_d.step()
            print(d_loss.item())
            g_loss.backward()
            opt_g.step()
        """,
    "zero_grad in a loop, at the end": """
        optimizers = [opt_d, opt_g]
        for x in data:
            d_loss, g_loss = D(x).mean(), -D(G(x)).mean()
            d_loss.backward()
            opt_d.step()
            g_loss.backward()
            opt_g.step()
            for each in optimizers:
                each.zero_grad()
        """,
    "methods of an agent, with twin critics": """
        class Agent:
            def __init__(self):
                self.actor, self.q1, self.q2, self.gamma = G, D, E, 0.9
                self.log_alpha = torch.zeros((), requires_grad=True)
                self.actor_opt, self.q1_opt, self.q2_opt, self.losses = opt_g, opt_d, opt_e, []

            def note(self, loss):
                self.losses.append(loss.item())

            def update(self, x):
                q1_loss, q2_loss = self.q1(x).square().mean(), self.q2(x).square().mean()
                action = self.actor(x) * self.log_alpha.exp()
                actor_loss = -torch.min(self.q1(action), self.q2(action)).mean()
                self.q1_opt.zero_grad()
                q1_loss.backward()
                self.q1_opt.step()
                self.q2_opt.zero_grad()
                q2_loss.backward()
                self.q2_opt.step()
                self.note(q2_loss * self.gamma)
                self.actor_opt.zero_grad()
                actor_loss.backward()
                self.actor_opt.step()
                return actor_loss.item()

        agent = Agent()
        for x in data:
            agent.update(x)
        """,
    "each backward pass has a method of its own": """
        class Model:
            def __init__(self):
                self.netG, self.netD, self.optimizers = G, D, {"g": opt_g, "d": opt_d}

            def backward_d(self):
                self.score.backward(retain_graph=True)

            def backward_g(self):
                (-self.score).backward()

            def optimize(self, x):
                self.score = self.netD(self.netG(x)).mean()
                self.optimizers["d"].zero_grad()
                self.backward_d()
                self.optimizers["d"].step()
                self.optimizers["g"].zero_grad()
                self.backward_g()
                self.optimizers["g"].step()

        model = Model()
        for x in data:
            model.optimize(x)
        """,
    "GradScaler": """
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        for x in data:
            score = D(G(x)).mean()
            opt_d.zero_grad()
            scaler.scale(score).backward(retain_graph=True)
            scaler.step(opt_d)
            opt_g.zero_grad()
            scaler.scale(-score).backward()
            scaler.step(opt_g)
            scaler.update()
        """,
    "a scheduler and clipping follow the step": """
        schedule = torch.optim.lr_scheduler.ExponentialLR(opt_d, 0.5)
        for x in data:
            score = D(G(x)).mean()
            opt_d.zero_grad()
            score.backward(retain_graph=True)
            opt_d.step()
            schedule.step()
            for p in D.parameters():
                p.data.clamp_(-0.3, 0.3)
            opt_g.zero_grad()
            (-score).backward()
            opt_g.step()
        """,
    "the step is under an if": """
        for i, x in enumerate(data):
            score = D(G(x)).mean()
            if i % 2 == 0:
                opt_d.zero_grad()
                score.backward(retain_graph=True)
                opt_d.step()
            opt_g.zero_grad()
            (-score).backward()
            opt_g.step()
        """,
    "the backward pass is under an if": """
        for i, x in enumerate(data):
            score = D(G(x)).mean()
            opt_d.zero_grad()
            score.backward(retain_graph=True)
            opt_d.step()
            if i % 2:
                opt_g.zero_grad()
                (-score).backward()
                opt_g.step()
        """,
    "critics step in a for loop": """
        critics, optimizers = [D, E], [opt_d, opt_e]
        for x in data:
            losses = [q(x).square().mean() for q in critics]
            actor_loss = -sum(q(G(x)).mean() for q in critics)
            for loss, each in zip(losses, optimizers):
                each.zero_grad()
                loss.backward()
                each.step()
            opt_g.zero_grad()
            actor_loss.backward()
            opt_g.step()
        """,
    "one step spoils two passes": """
        for x in data:
            g_loss, e_loss = D(G(x)).mean(), D(E(x)).mean()
            opt_d.zero_grad()
            D(x).mean().backward()
            opt_d.step()
            opt_g.zero_grad()
            g_loss.backward()
            opt_g.step()
            opt_e.zero_grad()
            e_loss.backward()
            opt_e.step()
        """,
    "the generator is partly frozen": "G[0].requires_grad_(False)" + GAN,
    "a step by hand": GAN.replace(
        "opt_d.step()  # the critic",
        "with torch.no_grad():\n        for p in D.parameters():\n            p -= 0.1 * p.grad",
    ),
    "a moving average": """
        E.requires_grad_(False)
        @torch.no_grad()
        def follow():
            for mean, p in zip(E.parameters(), D.parameters()):
                mean.lerp_(p, 0.5)
        for x in data:
            loss = E(G(x)).mean()
            follow()
            opt_g.zero_grad()
            loss.backward()
            opt_g.step()
        """,
    "clipping, with zero_grad after it": """
        for x in data:
            loss = D(x).mean()
            with torch.no_grad():
                D[2].weight.clamp_(-0.1, 0.1)
            opt_d.zero_grad()
            loss.backward()
            opt_d.step()
        """,
}


@pytest.mark.parametrize("name", SAFE)
def test_a_safe_edit_learns_the_same(name, tmp_path):
    script = Script(tmp_path, SAFE[name])
    assert script.mend(), script.after
    torch.testing.assert_close(weights_after(script.mended), script.weights_at_old_values())


def test_the_step_moves_with_its_comment_and_the_pass_is_restricted(tmp_path):
    script = Script(tmp_path, GAN)
    script.mend()
    assert script.after.splitlines()[-4:] == [
        "    opt_g.zero_grad()",
        "    (-score).backward(inputs=list(G.parameters()))",
        "    opt_d.step()  # the critic",
        "    opt_g.step()",
    ]


LAYOUTS = {
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "tabs": lambda text: text.replace("    ", "\t"),
    "BOM": lambda text: "\ufeff" + text,
    "accents": lambda text: text.replace("score", "größe"),
    "no last newline": str.rstrip,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_files_layout_makes_no_difference(layout, tmp_path):
    (tmp_path / "other").mkdir()
    plain, other = Script(tmp_path, GAN), Script(tmp_path / "other", GAN, LAYOUTS[layout])
    assert plain.mend() and other.mend()
    assert other.after == LAYOUTS[layout](plain.after)


RNN = """
h = None
for x in data:
    h = cell(x, h)
    opt.zero_grad()
    h.sum().backward(retain_graph=True)
    opt.step()
"""
MEMORY = """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.memory = cell, torch.zeros(3, 4)

    def forward(self, x):
        self.memory = self.cell(x, self.memory)
        return self.memory.sum()

model = Model()
for x in data:
    opt.zero_grad()
    model(x).backward(retain_graph=True)
    opt.step()
"""
# Each loop, with the lines that its edit adds.
UNSAFE = {
    "the generator's gradient was never cleared from the critic": (
        """
        for x in data:
            d_loss, g_loss = D(x).mean(), -D(G(x)).mean()
            d_loss.backward()
            opt_d.step()
            opt_d.zero_grad()
            g_loss.backward()
            opt_g.step()
            opt_g.zero_grad()
        """,
        ["g_loss.backward(inputs=list(G.parameters()))", "opt_d.step()", "opt_d.zero_grad()"],
    ),
    "a helper runs both backward and step": (
        """
        def update(optimizer, loss):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        for x in data:
            action = G(x)
            value = D(action)
            actor_loss = -value.mean()
            update(opt_d, D(x).mean())
            update(opt_g, actor_loss)
        """,
        ["update(opt_d, D(x).mean())"],
    ),
    "one optimizer steps for each of two losses": (
        """
        for x in data:
            out = D(x)
            opt_d.zero_grad()
            out.mean().backward(retain_graph=True)
            opt_d.step()
            opt_d.zero_grad()
            out.square().mean().backward()
            opt_d.step()
        """,
        ["out = D(x)"],
    ),
    "a fresh forward pass needs the step": (
        """
        for x in data:
            with torch.autocast("cpu", enabled=False):
                real = D(x)
            opt_d.zero_grad()
            real.mean().backward(retain_graph=True)
            opt_d.step()
            opt_g.zero_grad()
            (D(G(x)) - real).square().mean().backward()
            opt_g.step()
        """,
        ['with torch.autocast("cpu", enabled=False):', "real = D(x)"],
    ),
    "the scaler updates between the passes": (
        SAFE["GradScaler"].replace("step(opt_d)", "step(opt_d)\n            scaler.update()"),
        ["scaler.scale(-score).backward(inputs=list(G.parameters()))", "scaler.step(opt_d)"],
    ),
    "the step comes ahead of its own backward pass": (
        """
        for x in data:
            loss = D(x).mean()
            opt_d.step()
            opt_d.zero_grad()
            loss.backward()
        """,
        ["opt_d.step()"],
    ),
    "clipping reads the gradients of both networks": (
        GAN.replace(
            "opt_g.step()",
            "nn.utils.clip_grad_norm_([*G.parameters(), *D.parameters()], 0.1)\n    opt_g.step()",
        ),
        ["(-score).backward(inputs=list(G.parameters()))", "opt_d.step()  # the critic"],
    ),
    "the state of an RNN": (RNN, ["h.sum().backward()", "h = h.detach()"]),
    "state without retain_graph": (RNN.replace("retain_graph=True", ""), ["h = h.detach()"]),
    "an attribute": (MEMORY, ["model(x).backward()", "model.memory = model.memory.detach()"]),
    "the states of stacked LSTM cells": (
        """
        cells, states = [nn.LSTMCell(4, 4), nn.LSTMCell(4, 4)], [None, None]
        opt = sgd(*cells)
        for x in data:
            for i, layer in enumerate(cells):
                states[i] = layer(x, states[i])
                x = states[i][0]
            opt.zero_grad()
            x.sum().backward(torch.ones(()), retain_graph=True)
            opt.step()
        """,
        [
            "x.sum().backward(torch.ones(()))",
            "states = [tuple(t.detach() for t in part) for part in states]",
        ],
    ),
    "state that a step function returns": (
        """
        def step(x, h):
            h = cell(x, h)
            opt.zero_grad()
            h.sum().backward()
            opt.step()
            return h
        state = None
        for x in data:
            state = step(x, state)
        """,
        ["h = h.detach()"],
    ),
    "a running loss": (
        """
        total = 0
        for x in data:
            total += D(x).mean()
            total.backward(retain_graph=True)
            opt_d.step()
        """,
        ["total.backward()", "total = total.detach()"],
    ),
    "old log-probabilities": (
        """
        for x in data:
            old = G(x).log_softmax(1)
            for epoch in range(3):
                opt_g.zero_grad()
                (G(x).log_softmax(1) - old).exp().mean().backward(retain_graph=True)
                opt_g.step()
        """,
        ["old = old.detach()", "(G(x).log_softmax(1) - old).exp().mean().backward()"],
    ),
    "advantages, whose critic has a loss of its own": (
        """
        advantage = data[0] - D(data[0])
        for x in data:
            opt_g.zero_grad()
            (G(x) * advantage).mean().backward(retain_graph=True)
            opt_g.step()
            critic_loss = (D(x) - x).square().mean()
            opt_d.zero_grad()
            critic_loss.backward()
            opt_d.step()
        """,
        ["advantage = advantage.detach()"],
    ),
    "a forward pass ahead of the loop": (
        """
        hidden = E(data[0])
        fake = G(hidden)
        for x in data:
            opt_g.zero_grad()
            (fake - x).square().mean().backward(retain_graph=True)
            opt_g.step()
        """,
        ["hidden = E(data[0])", "fake = G(hidden)", "(fake - x).square().mean().backward()"],
    ),
}


@pytest.mark.parametrize("name", UNSAFE)
def test_an_edit_that_changes_what_is_learned_is_unsafe_and_trains(name, tmp_path):
    loop, added = UNSAFE[name]
    script = Script(tmp_path, loop)
    assert not script.mend() and script.added() == set(added), script.after
    with diagnosis() as report:
        weights_after(script.mended)
    assert report.hazards == []


@pytest.mark.parametrize(
    "name", ["a helper runs both backward and step", "the scaler updates between the passes"]
)
def test_a_move_that_cannot_be_checked_pass_by_pass_still_learns_the_same(name, tmp_path):
    script = Script(tmp_path, UNSAFE[name][0])
    script.mend()
    torch.testing.assert_close(weights_after(script.mended), script.weights_at_old_values())


# Each loop, with a part of the reason why it gets no edit.
UNDECIDED = {
    "one helper clears both gradients": (
        "def clear():\n    opt_d.zero_grad()\n    opt_g.zero_grad()"
        + GAN.replace("opt_g.zero_grad()", "clear()"),
        "cannot move past",
    ),
    "a continue may skip the step": (
        GAN.replace("    opt_g.zero", "    if x.sum() > 99:\n        continue\n    opt_g.zero"),
        "cannot move past",
    ),
    "two optimizers share an encoder": (
        """
        first, second = sgd(G, D), sgd(G, E)
        code = G(data[0])
        D(code).mean().backward(retain_graph=True)
        first.step()
        second.zero_grad()
        E(code).mean().backward()
        second.step()
        """,
        "does not show whether",
    ),
    "the update that would move needs the other network": (
        """
        def update(optimizer, loss):
            optimizer.zero_grad()
            loss.backward(retain_graph=True)
            optimizer.step()
        score = D(G(data[0])).mean()
        update(opt_d, score)
        update(opt_g, -score)
        """,
        "runs a backward pass as well as the step",
    ),
    "optimizers share weights": (
        """
        optimizers = [sgd(G, D), sgd(G, E)]
        code = G(data[0])
        for each, loss in zip(optimizers, [D(code).mean(), E(code).mean()]):
            each.zero_grad()
            loss.backward(retain_graph=True)
            each.step()
        """,
        "not a statement of its own",
    ),
    "a buffer of actions is the only way to the actor": (
        """
        actions = [G(x) for x in data]
        for action in actions:
            opt_g.zero_grad()
            action.sum().backward()
            opt_g.step()
        """,
        "`actions` carries the old graph",
    ),
    "a list that is never cleared": (
        """
        log_probs = []
        for x in data:
            log_probs.append(G(x).sum())
            torch.stack(log_probs).sum().backward(retain_graph=True)
            opt_g.step()
        """,
        "`log_probs` carries the old graph",
    ),
    "the loop is in a trainer that cannot name the state": (
        MEMORY.partition("for x")[0]
        + "def fit(forward):\n    for x in data:\n        forward(x).backward()\n"
        + "fit(model.forward)",
        "`self.memory` carries the old graph",
    ),
    "a scaled leaf": (
        """
        w = torch.randn(4, requires_grad=True) * torch.full((4,), 0.1)
        for x in data:
            (x @ w).sum().backward()
        """,
        "`w` carries the old graph",
    ),
    "two losses of one forward pass": (
        """
        fake = G(data[0])
        D(fake).mean().backward()
        (-D(fake)).mean().backward()
        """,
        "`fake` carries the old graph",
    ),
    "the input is overwritten": (
        """
        def update(optimizer, loss):
            loss.backward()
            optimizer.step()
        for x in data:
            x = D(x)
            update(opt_d, D(data[0]).mean())
            update(opt_d, x.mean())
        """,
        "`x` is not computed in the same block",
    ),
}


@pytest.mark.parametrize("name", UNDECIDED)
def test_where_no_edit_is_known_to_be_right_there_is_none(name, tmp_path):
    loop, reason = UNDECIDED[name]
    with pytest.raises(CannotPatch, match=reason):
        Script(tmp_path, loop).mend()
