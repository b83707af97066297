"""The command line: a thin shell over the public functions, which are imported only when they run."""

import warnings
from typing import Any

import click

from .. import __version__
from ..errors import TrajectoryError, TrajectoryWarning
from . import analyses, experiments, runs
from .advice import advised, echo, spelled_out


class Commands(click.Group):
    """Prints the package's errors and warnings as plain lines."""

    def invoke(self, ctx: click.Context) -> Any:
        usual = warnings.showwarning
        shown = set()

        def show(message: Any, category: type[Warning], *args: Any, **kwargs: Any) -> None:
            if not issubclass(category, TrajectoryWarning):
                usual(message, category, *args, **kwargs)
            elif str(message) not in shown:
                shown.add(str(message))
                echo(f"Warning: {advised(message)}", err=True)

        with warnings.catch_warnings():
            warnings.simplefilter("always", TrajectoryWarning)
            warnings.showwarning = show
            try:
                return super().invoke(ctx)
            except TrajectoryError as error:
                raise click.ClickException(spelled_out(advised(error))) from None


@click.group(cls=Commands, commands=[*runs.COMMANDS, *analyses.COMMANDS, *experiments.COMMANDS])
@click.version_option(__version__, prog_name="tl-trajectory")
def main() -> None:
    """Trace how a language model's decision forms across depth, and test what causes it."""
