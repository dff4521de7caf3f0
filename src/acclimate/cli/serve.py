"""The command that serves a run."""

from pathlib import Path
from typing import Annotated, Any, cast

import typer

from acclimate.cli import options
from acclimate.cli.operating_point import Probabilities, sets_operating_point


@sets_operating_point
def serve(
    run: options.RunFolder,
    host: Annotated[
        str, typer.Option(help="The address to listen on. Beyond localhost, set ACCLIMATE_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 picks a free one.")] = 8080,
    workers: Annotated[int, typer.Option(help="Processes, each with a copy of the model.")] = 1,
    monitor_every: Annotated[
        int | None, typer.Option(help="Keep the served inputs, and monitor each so many items.")
    ] = None,
    keep_in: Annotated[
        Path | None, typer.Option(help="The folder for those inputs. Else RUN/served.")
    ] = None,
    keep_mb: Annotated[float, typer.Option(help="The most that they may take on disk.")] = 1000,
    max_body_mb: Annotated[float, typer.Option(help="A larger request gets a 413.")] = 32,
    model: options.WhichModel = "delivered",
    probabilities: Probabilities = False,
    *,
    rule: dict[str, Any],
) -> None:
    """Answer HTTP requests in MLflow's scoring protocol, and watch them for shift."""
    options.start_engine()
    from acclimate.serving import command

    command.serve(
        run,
        host=host,
        port=port,
        workers=workers,
        monitor_every=monitor_every,
        keep_in=keep_in,
        keep_mb=keep_mb,
        max_body_mb=max_body_mb,
        model=cast(Any, model),
        probabilities=probabilities,
        **rule,
    )
