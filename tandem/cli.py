"""The `tandem` command."""

import inspect
import sys
from typing import Annotated, Any

import typer

from tandem.core.config import DeviceName, ServeConfig
from tandem.core.errors import TandemError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def serve(**flags: Any) -> None:
    """Start a cluster on this machine, and serve MODEL until Ctrl-C."""
    config = ServeConfig.checked(**flags)
    from tandem.cluster.launch import serve_until_stopped  # so that --help does not wait for Ray

    serve_until_stopped(config)


def _flags_of_config() -> inspect.Signature:
    parameters = []
    for name, field in ServeConfig.model_fields.items():
        kind = typer.Argument if field.is_required() else typer.Option
        parameters.append(
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=inspect.Parameter.empty if field.is_required() else field.default,
                annotation=Annotated[field.annotation, kind(help=field.description)],
            )
        )
    return inspect.Signature(parameters)


serve.__signature__ = _flags_of_config()  # type: ignore[attr-defined]
app.command()(serve)


@app.command()
def build(
    device: Annotated[DeviceName | None, typer.Option(help="Default: as for serve.")] = None,
    cuda_arch: Annotated[
        int | None, typer.Option(help="Compile for this GPU, such as 90, even if it is not here.")
    ] = None,
) -> None:
    """Compile the kernels now, and not at first use."""
    from tandem.ops import build as builder
    from tandem.ops.backend import Backend

    if cuda_arch is None:
        print(Backend.choose(device, None).build())
    else:
        print(builder.build(builder.Target.cuda(divmod(cuda_arch, 10))))


def main() -> None:
    try:
        app()
    except TandemError as error:
        sys.exit(f"error: {error}")
