"""Fills a model's weights on several threads, so that some read files while others copy."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Self

from tandem.ops.device import Device
from tandem.ops.tensor import Tensor

_MAX_BYTES_IN_FLIGHT = 2 << 30  # on the host or the device; a larger job runs alone


class LoadQueue:
    """Inside a `with` block, jobs run on the device's load threads and are done when it ends.
    Outside one, or on a device with no such threads, each runs as it is submitted.

    It keeps the jobs and the tensors that they fill. So a job holds no values, and can run again.
    """

    def __init__(self, device: Device, report: Callable[[int], object] = id) -> None:
        """`report` is told the bytes done so far, on the thread that submits."""
        self._device = device
        self._report = report
        self.tensors: list[Tensor] = []
        self._jobs: list[tuple[int, Callable[[], None]]] = []
        self._threads: ThreadPoolExecutor | None = None
        self._running: dict[Future[None], int] = {}  # with their bytes
        self._finished: SimpleQueue[Future[None]] = SimpleQueue()  # thousands may be in flight
        self._bytes_in_flight = self._bytes_done = 0

    def __enter__(self) -> Self:
        if count := self._device.load_threads:
            self._threads = ThreadPoolExecutor(count, "load", self._device.bind_thread)
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            while self._running and not failure:
                self._wait()
        finally:
            if self._threads:
                self._threads.shutdown(cancel_futures=True)
            self._threads, self._running = None, {}
            self._finished, self._bytes_in_flight = SimpleQueue(), 0

    def track(self, weight: Tensor) -> Tensor:
        self.tensors.append(weight)
        return weight

    def submit(self, size: int, job: Callable[[], None]) -> None:
        """`size` is the bytes that it fills. An earlier job's error may be raised here."""
        self._jobs.append((size, job))
        self._start(size, job)

    def run_again(self) -> None:
        self._report = id
        with self:
            for size, job in self._jobs:
                self._start(size, job)

    def _start(self, size: int, job: Callable[[], None]) -> None:
        if self._threads is None:
            self._run(job)
            self._report_done(size)
            return
        while self._running and self._bytes_in_flight + size > _MAX_BYTES_IN_FLIGHT:
            self._wait()
        self._running[future := self._threads.submit(self._run, job)] = size
        self._bytes_in_flight += size
        future.add_done_callback(self._finished.put)

    def _run(self, job: Callable[[], None]) -> None:
        job()
        self._device.synchronize()

    def _wait(self) -> None:
        (future := self._finished.get()).result()
        self._bytes_in_flight -= (size := self._running.pop(future))
        self._report_done(size)

    def _report_done(self, size: int) -> None:
        self._bytes_done += size
        self._report(self._bytes_done)
