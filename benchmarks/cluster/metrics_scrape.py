"""What /metrics costs an ingress's event loop, for synthetic clusters that are scraped every 50 ms.

python -m benchmarks.cluster.metrics_scrape
"""

import argparse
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


def make_actor(number: int) -> ActorSnapshot:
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
    actors = [make_actor(number) for number in range(count)]
    snapshot = MetricsSnapshot({}, actors, actors, QueueStats())
    exposition = Exposition("tandem", "model", lambda: snapshot)
    render_seconds, pauses, text = [], [], b""
    for _ in range(_SCRAPES):
        scrape, turns = asyncio.create_task(exposition.text()), []
        while not scrape.done():
            began = time.thread_time()
            await asyncio.sleep(0)
            turns.append(time.thread_time() - began)
        if scrape.result() is not text:
            text = scrape.result()
            render_seconds.append(sum(turns))
            pauses.append(max(turns))
        await asyncio.sleep(max(_INTERVAL_SECONDS - sum(turns), 0))
    print(
        f"{count:,} actors: {len(text) / 1e3:,.0f} kB, written {len(render_seconds)} times in "
        f"{_SCRAPES} scrapes, {1e3 * median(render_seconds):.1f} ms each, "
        f"longest turn {1e3 * median(pauses):.1f} ms, "
        f"{sum(render_seconds) / (_SCRAPES * _INTERVAL_SECONDS):.1%} of the loop"
    )


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for size in (3, 64, 1024):
        asyncio.run(measure(size))


if __name__ == "__main__":
    main()
