"""The `%%diagnose` cell magic, which `%load_ext fx_inplace_fix` adds to IPython and Jupyter."""

from __future__ import annotations

import ast
import re
import sys
from types import CodeType

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, cell_magic, magics_class, no_var_expand
from IPython.core.magic_arguments import argument, magic_arguments, parse_argstring
from IPython.display import display

from ..examine.diagnosis import diagnosis
from ..ir.hazard import Unexamined
from ..ir.site import call_model, cell_name
from ..report.report import Report

_NO_BACKWARD = Unexamined(
    "training, because no backward pass ran",
    "Put the forward and the backward pass into this cell.",
)
_FAILED = Unexamined(
    "the rest of the cell, which raised an error",
    "If a hazard ended it, `%%diagnose --keep-going` lists the others too.",
)


@magics_class
class DiagnoseMagics(Magics):
    """Holds `%%diagnose`."""

    shell: InteractiveShell

    @magic_arguments()
    @argument("--keep-going", action="store_true", help="Repair each hazard, and so list them all.")
    @argument("--fix", action="store_true", help="Keep going, and print a patch as well.")
    @argument("name", nargs="?", help="A variable to keep the report in.")
    @no_var_expand
    @cell_magic
    def diagnose(self, line: str, cell: str) -> object:
        """Runs the cell, and names the saving and the writing line of each in-place hazard."""
        options = parse_argstring(self.diagnose, line)
        if options.name and not options.name.isidentifier():
            raise UsageError(f"`{options.name}` cannot name a variable. Write `%%diagnose report`.")
        statements, last_expression = self._compile(line, cell)
        variables = self.shell.user_global_ns, self.shell.user_ns
        passes: list[None] = []
        missed = [_FAILED]
        block = diagnosis(
            keep_going=options.keep_going or options.fix, on_backward=lambda: passes.append(None)
        )
        report = None
        try:
            with block as report:
                call_model(exec, statements, *variables)
                value = last_expression and call_model(eval, last_expression, *variables)
            missed = [] if passes else [_NO_BACKWARD]
            return value
        finally:
            if report is not None:
                self._show(report.lacking(missed), options.name, options.fix)

    def _compile(self, line: str, cell: str) -> tuple[CodeType, CodeType | None]:
        """The cell's statements, and apart from them a last expression, whose value is shown."""
        shell = self.shell
        # The magic's own line and any blank ones are put back, so that lines keep their numbers.
        body = re.sub(r"\A(\s*\n)", "", cell)
        blank_lines = "\n" * (cell.count("\n") - body.count("\n"))
        source = f"# %%diagnose\n{blank_lines}{shell.transform_cell(body)}"
        file = shell.compile.cache(source, _running_cell(), raw_code=f"%%diagnose {line}\n{cell}")
        tree = shell.transform_ast(shell.compile.ast_parse(source, file))
        last_expression = None
        if tree.body and isinstance(tree.body[-1], ast.Expr) and not cell.rstrip().endswith(";"):
            last_expression = shell.compile(ast.Expression(tree.body.pop().value), file, "eval")
        return shell.compile(tree, file, "exec"), last_expression

    def _show(self, report: Report, name: str | None, shows_patch: bool) -> None:
        if name:
            self.shell.user_ns[name] = report
        display(report)
        if shows_patch:
            print(report.patch(), end="")


def _running_cell() -> int:
    """Its number. IPython's versions advance `execution_count` at different times."""
    frame = sys._getframe()
    while frame.f_back is not None:
        frame = frame.f_back
        if name := cell_name(frame.f_code.co_filename):
            return int(name.removeprefix("Cell "))
    return 0
