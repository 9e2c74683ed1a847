"""The `tandem` command."""

import inspect
import sys
import time
from collections.abc import Callable
from shlex import quote
from typing import Annotated, Any

import typer

from tandem.core.config import DeviceName, ModelSettings, ServeConfig, TrainConfig
from tandem.core.errors import TandemError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

Command = Callable[..., None]


def _variable_for(name: str) -> str | None:
    """Other users of a machine can read a command line."""
    return f"TANDEM_{name.upper()}" if name.endswith("api_key") else None


def _command_with_flags_of(config: type[ModelSettings]) -> Callable[[Command], Command]:
    parameters = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=inspect.Parameter.empty if field.is_required() else field.default,
            annotation=Annotated[
                field.annotation,
                (typer.Argument if name == "model" else typer.Option)(
                    help=field.description, envvar=_variable_for(name)
                ),
            ],
        )
        for name, field in config.model_fields.items()
    ]

    def register(command: Command) -> Command:
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return app.command()(command)

    return register


@_command_with_flags_of(ServeConfig)
def serve(**flags: Any) -> None:
    """Start a cluster on this machine, and serve MODEL until Ctrl-C."""
    config = ServeConfig.checked(**flags)
    from tandem.cluster.launch import serve_until_stopped  # so that --help does not wait for Ray

    serve_until_stopped(config)


@_command_with_flags_of(TrainConfig)
def train_mtp(**flags: Any) -> None:
    """Train an MTP head for MODEL, to use with --speculative mtp."""
    began, config = time.monotonic(), TrainConfig.checked(**flags)
    from tandem.training.run import train_head

    path, acceptance = train_head(config, began)
    print(acceptance)
    print(f"Saved {path}. Use it with: --speculative mtp --mtp-weights {quote(str(path.parent))}")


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
