"""How far a load has come, and a bar that shows it."""

from typing import NamedTuple, Self

from tqdm import tqdm

_QUIET_SECONDS = 1  # a load that is over by then shows nothing


class Progress(NamedTuple):
    done: int = 0  # bytes of weights, with any float of 16 bits or more counted as bfloat16
    total: int = 0


class ProgressBar:
    """Shows the loading of weights on stderr."""

    def __init__(self) -> None:
        self._bar: tqdm | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def show(self, progress: Progress) -> None:
        if not progress.total:
            return
        if self._bar is None:
            self._bar = tqdm(
                desc="Loading weights", unit="B", unit_scale=True, delay=_QUIET_SECONDS
            )
        self._bar.total = progress.total
        self._bar.update(progress.done - self._bar.n)
        if progress.done == progress.total:
            self._bar.close()
