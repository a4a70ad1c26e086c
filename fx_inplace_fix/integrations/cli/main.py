"""The commands and their options. Nothing here imports torch, so `--help` answers at once."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import click

from ...errors import UsageError

Command = TypeVar("Command", bound=Callable[..., int])

TARGET_HELP = """TARGET is `path/file.py:Name` or `package.module:name`, and names a class, a
factory, an instance or a plain function."""


class _Commands(click.Group):
    """Exits with what a command returns, and gives misuse one message, with no traceback."""

    def invoke(self, context: click.Context) -> Any:
        try:
            sys.exit(super().invoke(context))
        except UsageError as error:
            click.echo(f"error: {error}", err=True)
            sys.exit(2)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="fx-inplace-fix")
def main() -> None:
    """Find and repair the in-place writes that break PyTorch's backward pass.

    Start with `run --fix train.py`, which prints a patch for a script that fails.

    Exits with 0 if there is no hazard, with 1 if there are some, with 2 on misuse, and with 3 if
    none was seen but a part was not examined.
    """


def _on_target(command: Command) -> Command:
    options = [
        click.argument("target"),
        click.option(
            "-a", "--arg", "arguments", multiple=True, metavar="[NAME=]VALUE",
            help="A constructor argument, as a Python literal or plain text. Repeat for more.",
        ),
        click.option(
            "-i", "--input", "inputs", multiple=True, metavar="[NAME=]SHAPE[:DTYPE][:grad]",
            help="An example input, such as 2x3x224x224, ids=2x16:int64, [2x4,2x8], {image:2x4} "
            "or 0.5. Repeat for more.",
        ),
        click.option("--eval", "evaluate", is_flag=True, help="Put the model in eval mode first."),
        click.option("--device", help="Move the model and the inputs there, such as to cuda."),
    ]  # fmt: skip
    for option in reversed(options):
        command = option(command)
    return command


_format = click.option(
    "--format",
    "form",
    type=click.Choice(["text", "json", "github", "html"]),
    default="text",
    show_default=True,
)
_unsafe_fixes = click.option(
    "--unsafe-fixes", is_flag=True, help="Include the edits that may change what is learned."
)


@main.command(epilog=TARGET_HELP)
@_on_target
@_format
def check(form: str, **target: Any) -> int:
    """Report the hazards of a model."""
    from . import commands

    return commands.check(commands.Target(**target), form)


@main.command(epilog=TARGET_HELP)
@_on_target
@click.option("--code", is_flag=True, help="Print it as Python code, and not as fx's nodes.")
def diff(code: bool, **target: Any) -> int:
    """Print the graph before and after its repair, as a diff."""
    from . import commands

    return commands.diff(commands.Target(**target), code)


@main.command(epilog=TARGET_HELP)
@_on_target
@click.option("--write", is_flag=True, help="Check a patched copy, and then edit the files.")
@_unsafe_fixes
def fix(write: bool, unsafe_fixes: bool, **target: Any) -> int:
    """Print a patch for the model's source."""
    from . import commands

    return commands.fix(commands.Target(**target), write, unsafe_fixes)


@main.command(context_settings={"allow_interspersed_args": False})
@click.option("--fix", is_flag=True, help="Keep going for a few steps, and print a patch.")
@click.option(
    "--write",
    is_flag=True,
    help="With --fix: run the script a second time, patched, and edit the files if it trains.",
)
@_unsafe_fixes
@click.option("--keep-going", is_flag=True, help="Repair each hazard, and so list them all.")
@click.option(
    "--steps",
    type=click.IntRange(min=1),
    metavar="N",
    help="Stop after N backward passes. The code after the loop does not run.",
)
@click.option(
    "--repair", is_flag=True, help="Train with each hazard repaired, and exit as it does."
)
@click.option("-m", "as_module", is_flag=True, help="SCRIPT is a module, as in `python -m`.")
@_format
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(script: str, arguments: tuple[str, ...], as_module: bool, **options: Any) -> int:
    """Watch an unedited script, and report or mend its hazards.

    SCRIPT is a Python file, or a launcher such as torchrun. Options for `run` come before it.
    """
    from .run import Options, Script, run

    return run(Script(script, arguments, as_module), Options(**options))
