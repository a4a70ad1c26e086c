"""Lets a pass run over the graph that `torch.compile` is capturing, before its backend gets it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

GraphPass = Callable[[fx.GraphModule], None]

# Whether an `except` in compiled code sees an op's error. Torch 2.9 ends the compilation instead.
CATCHES_OP_ERRORS = torch.__version__ >= "2.14"


def at_compile_time(function: Callable[[Any], None]) -> None:
    """Dynamo calls `function` with a context while it traces this line."""
    from torch._dynamo.comptime import comptime

    comptime(function)


def break_graph() -> None:
    torch._dynamo.graph_break()


def add_pass(context: Any, graph_pass: GraphPass) -> None:
    """Call this from a `comptime` function, whose `context` leads to the graph."""
    output = _output_of(context)
    compile_graph = output.call_user_compiler
    if getattr(compile_graph, "graph_pass", None) is graph_pass:
        return

    def compile_after_pass(module: fx.GraphModule, *args: Any) -> Any:
        graph_pass(module)
        return compile_graph(module, *args)

    vars(compile_after_pass)["graph_pass"] = graph_pass
    output.call_user_compiler = compile_after_pass


def regions_of(context: Any) -> list[fx.Graph]:
    """The bodies of the checkpoints and custom Functions that have been captured so far."""
    parts = _output_of(context).nn_modules.values()
    modules = (m for part in parts if isinstance(part, fx.GraphModule) for m in part.modules())
    return [module.graph for module in modules if isinstance(module, fx.GraphModule)]


def _output_of(context: Any) -> Any:
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output


def example_of(node: fx.Node) -> Any:
    """What the node gave when Dynamo ran it on fake tensors."""
    return node.meta.get("example_value")


def set_example(node: fx.Node, value: Any) -> None:
    node.meta["example_value"] = value
