"""What /metrics costs an ingress's event loop, for made-up clusters that are scraped every 50 ms.

python -m benchmarks.cluster.metrics_scrape
"""

import asyncio
import time
from statistics import median

from tandem.cluster.common.messages import ActorSnapshot, QueueStats
from tandem.cluster.metrics.exposition import Exposition, MetricsSnapshot
from tandem.core.block_counts import BlockCounts
from tandem.core.fingerprint import Fingerprint
from tandem.core.messages import ActorInfo, ActorStatus, Endpoint
from tandem.core.stats import Counters, DraftCounts, EngineStats

_SCRAPES, _INTERVAL_SECONDS = 100, 0.05


def actor(number: int) -> ActorSnapshot:
    endpoint = Endpoint(f"actor-{number:08x}", Fingerprint(16, "", "", "", "", "", ""), 9000, {})
    report = EngineStats(
        running=100,
        waiting=10,
        blocks=BlockCounts(9000, 1000, 3000, 5000),
        counters=Counters(10**9, 10**9, 10**8),
        transfer_bytes={"cuda_ipc": 10**12, "object_store": 0},
        transfer_seconds={"cuda_ipc": 100 / 3, "object_store": 0},
        drafts=DraftCounts(10**6, 10**6, (10**5,) * 3),
    )
    return ActorSnapshot(
        ActorInfo("", 0, endpoint, 256), ActorStatus("decode", "serving", report, 1000 / 3)
    )


async def measure(count: int) -> None:
    actors = [actor(number) for number in range(count)]
    view = MetricsSnapshot({}, actors, actors, QueueStats())
    exposition, writings, pauses, text = Exposition("tandem", "model", lambda: view), [], [], b""
    for _ in range(_SCRAPES):
        scrape, turns = asyncio.create_task(exposition.text()), []
        while not scrape.done():
            began = time.thread_time()
            await asyncio.sleep(0)
            turns.append(time.thread_time() - began)
        if scrape.result() is not text:
            text = scrape.result()
            writings.append(sum(turns))
            pauses.append(max(turns))
        await asyncio.sleep(max(_INTERVAL_SECONDS - sum(turns), 0))
    print(
        f"{count:,} actors: {len(text) / 1e3:,.0f} kB, written {len(writings)} times in "
        f"{_SCRAPES} scrapes, {1e3 * median(writings):.1f} ms each, "
        f"longest turn {1e3 * median(pauses):.1f} ms, "
        f"{sum(writings) / (_SCRAPES * _INTERVAL_SECONDS):.1%} of the loop"
    )


if __name__ == "__main__":
    for size in (3, 64, 1024):
        asyncio.run(measure(size))
