"""The commands and their options. Nothing here imports torch, so `--help` answers at once."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import click

from ...errors import UsageError

TARGET_HELP = """TARGET is `path/file.py:Name` or `package.module:name`, and names a class, a
factory, an instance or a plain function."""


class _Commands(click.Group):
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

    Exits with 0 if there is no hazard, with 1 if there are some, and with 2 on misuse.
    """


def _on_target(command: Callable[..., int]) -> Callable[..., int]:
    options = [
        click.argument("target"),
        click.option(
            "-a", "--arg", "arguments", multiple=True, metavar="[NAME=]VALUE",
            help="A constructor argument, as a Python literal or plain text. Repeat for more.",
        ),
        click.option(
            "-i", "--input", "inputs", multiple=True, metavar="[NAME=]SHAPE[:DTYPE][:grad]",
            help="An example input, such as 2x3x224x224 or ids=2x16:int64. Repeat for more.",
        ),
        click.option("--eval", "evaluate", is_flag=True, help="Put the model in eval mode first."),
    ]  # fmt: skip
    for option in reversed(options):
        command = option(command)
    return command


def _format(*choices: str) -> Any:
    return click.option(
        "--format", "form", type=click.Choice(choices), default="text", show_default=True
    )


@main.command(epilog=TARGET_HELP)
@_on_target
@_format("text", "json", "github", "html")
def check(form: str, **target: Any) -> int:
    """Report the hazards of a model."""
    from . import commands

    return commands.check(commands.Target(**target), form)


@main.command(epilog=TARGET_HELP)
@_on_target
def diff(**target: Any) -> int:
    """Print the graph before and after its repair, as a diff."""
    from . import commands

    return commands.diff(commands.Target(**target))


@main.command(epilog=TARGET_HELP)
@_on_target
@click.option("--write", is_flag=True, help="Check a patched copy, and then edit the files.")
def fix(write: bool, **target: Any) -> int:
    """Print a patch for the model's source."""
    from . import commands

    return commands.fix(commands.Target(**target), write)


@main.command(context_settings={"allow_interspersed_args": False})
@click.option("-m", "as_module", is_flag=True, help="SCRIPT is a module, as in `python -m`.")
@click.option("--repair", is_flag=True, help="Run it under copy_on_write() instead.")
@_format("text", "json", "github", "html")
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(script: str, arguments: tuple[str, ...], as_module: bool, repair: bool, form: str) -> Any:
    """Run an unedited script under diagnose()."""
    from . import commands

    return commands.run(commands.Script(script, arguments, as_module), repair, form)
