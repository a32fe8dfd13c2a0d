"""The `ranca` entry point. Each subcommand parses options, calls a public function and prints."""

from importlib.metadata import version
from typing import Annotated

import typer

from ranca_jax.cli import analyze, segment, train, view
from ranca_jax.cli.console import create_app, run_app

app = create_app()


@app.callback(invoke_without_command=True)
def _handle_global_options(
    context: typer.Context,
    show_version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    """Segment and count nuclei in fluorescence microscopy images."""
    if context.invoked_subcommand is None:
        print(f"ranca-jax {version('ranca-jax')}" if show_version else context.get_help())


for command in (
    segment.demo,
    segment.inspect,
    segment.segment,
    segment.measure,
    view.view,
    analyze.compare,
    analyze.verify,
    analyze.estimate,
    train.evaluate,
    train.suggest,
    train.finetune,
    train.train,
):
    app.command()(command)  # type: ignore[type-var]


def main() -> None:
    """Run the `ranca` command on `sys.argv`, and exit with its status."""
    run_app(app)
