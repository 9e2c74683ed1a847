"""The functions of docs/clients.md, as printed there."""

import re
from pathlib import Path

_PAGE = Path(__file__).parents[2] / "docs/clients.md"
_NAMES = {}
exec("\n".join(re.findall(r"(?s)```python\n(.*?)```", _PAGE.read_text())), _NAMES)

stream_chat, stream_token_ids = _NAMES["stream_chat"], _NAMES["stream_token_ids"]
