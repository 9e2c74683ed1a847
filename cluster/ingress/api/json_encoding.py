"""The type of a JSON object, and its encoding in responses."""

import json
from typing import Any

Json = dict[str, Any]


def encode_json(data: Json) -> bytes:
    # ASCII only: some clients split lines at U+2028 and other Unicode separators.
    return json.dumps(data, separators=(",", ":")).encode()
