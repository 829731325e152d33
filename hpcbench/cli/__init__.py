"""The command line. Commands import what they need when they run, to keep `--help` quick."""

import gc
import logging
import os
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated

import typer

from hpcbench import __version__
from hpcbench.cli import campaigns, check, plans, proposals, reports, specs, tune, workloads
from hpcbench.cli.output import LogPrinter, guarded_streams, printable
from hpcbench.errors import HpcbenchError

_USE_UTF8 = "use UTF-8 for names and the locale, as with `export LC_ALL=C.UTF-8`"


def _with_user_paths(command: Callable[..., object]) -> Callable[..., object]:
    """A shell leaves the `~` in `--out=~/runs`, and in `~runs/x` if there is no such user."""

    def expanded(value: object) -> object:
        from hpcbench.files import user_path

        if isinstance(value, list):
            return [expanded(item) for item in value]
        return user_path(value) if isinstance(value, Path) else value

    @wraps(command)
    def run(**arguments: object) -> object:
        return command(**{name: expanded(value) for name, value in arguments.items()})

    return run


app = typer.Typer(
    help="Measure how training scales on a SLURM cluster, and report it.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for module in (specs, plans, check, workloads, tune, campaigns, reports, proposals):
    for registered in module.app.registered_commands:
        assert registered.callback
        registered.callback = _with_user_paths(registered.callback)
    app.add_typer(module.app)


@app.callback(invoke_without_command=True)
def _options(
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    if version:
        print(f"hpcbench {__version__}")
        raise typer.Exit


def main() -> None:
    """Run a command, turning expected failures into a message and an exit status."""
    # Commands build many small objects and few cycles, and the default collects every 700.
    gc.set_threshold(50_000)
    logger = logging.getLogger("hpcbench")
    logger.setLevel(logging.DEBUG)
    logger.addHandler(LogPrinter())
    logger.propagate = False
    with guarded_streams():
        try:
            app(prog_name="hpcbench")
        except HpcbenchError as error:
            print(printable(str(error)), file=sys.stderr)
            sys.exit(error.exit_status)
        except UnicodeEncodeError as error:  # in a file's name, or a batch script
            text = error.object[error.start : error.end]
            print(f"{text!a} cannot be written in {error.encoding}; {_USE_UTF8}", file=sys.stderr)
            sys.exit(2)
        except OSError as error:
            place = f"{os.fsdecode(error.filename)}: " if error.filename else ""
            print(printable(f"{place}{error.strerror or error}"), file=sys.stderr)
            sys.exit(1)
