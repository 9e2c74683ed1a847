"""The URL argument of status and bench. It imports little, since --help needs it."""

from typing import Annotated

import typer

DEFAULT_URL = "http://127.0.0.1:8000"

Url = Annotated[str, typer.Argument(help="The server, with or without http:// and /v1.")]
