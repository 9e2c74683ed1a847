"""`tandem doctor --address`: tries what an actor would use between a cluster's nodes.

Rank channels are tried between all nodes, both ways. Collectives and KV transports are tried within
each node and from each node to the next, which shows a slow one; collectives also over all nodes.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import permutations
from typing import Any

from tandem.cluster.common import ray_compat
from tandem.cluster.launch.existing_cluster import connect
from tandem.cluster.launch.probes import Node, ProbeTimeout, list_nodes, wait_for_all
from tandem.commands.doctor.collective_checks import STEP_TOKENS, WIDTH
from tandem.commands.doctor.probe_pool import Place, ProbePool
from tandem.commands.doctor.rank_probe import RankProbe
from tandem.core.config import DeviceName, LibraryName
from tandem.core.errors import TandemError

_ADVICE = {
    "start": "check that Tandem is installed there, and run `tandem doctor` on that node",
    "channel": "check that the nodes' firewalls and routes let them reach each other on all "
    "ephemeral TCP ports",
    "NCCL": "start Ray with NCCL_DEBUG=WARN and read the probes' logs; check NCCL_SOCKET_IFNAME, "
    "NCCL_IB_HCA and the size of /dev/shm",
    "Gloo": "check the extra `gloo` and the firewalls of these nodes",
    "shared memory": "check that the node has free memory, and that /proc is mounted",
    "cuda_ipc": "check that `nvidia-smi topo -p2p r` shows peer access between the GPUs",
    "mooncake": "check Mooncake's ports, and for RDMA that `ibv_devinfo` shows an active port",
    "object_store": "check Ray's object manager ports and the size of its object store",
}


def check_cluster(
    address: str,
    device: DeviceName | None,
    library: LibraryName | None,
    kv_transport: str | None,
    seconds: float,
) -> bool:
    """Prints a row for each try. Returns whether none failed."""
    logs = connect(address)
    ray_compat.mute_error_reports()
    nodes = list_nodes()
    device = device or ("cuda" if any(node.gpus for node in nodes) else "cpu")
    table, usable = Table(), choose_nodes(nodes, device)
    print(f"Nodes in the cluster: {len(nodes)}. Trying {len(usable)} of them, on {device}.")
    for node in nodes:
        if device == "cuda" and (busy := node.gpus - node.free_gpus):
            text = f"{busy} of its {node.gpus} GPUs are in use, and are left out"
            table.add("GPUs", node.address, "note", text)
    probes = ProbePool(device, library)
    try:
        ClusterChecks(probes, table, seconds).run(usable, kv_transport)
    finally:
        probes.stop(usable)
    if table.failures:
        print(f"\nFailed: {table.failures}. The probes' logs are in {logs} on each node.")
    else:
        print("\nEvery try passed.")
    return not table.failures


def choose_nodes(nodes: Sequence[Node], device: DeviceName) -> list[Node]:
    """Those on which a rank could start now."""
    if usable := [node for node in nodes if (node.has_cpus if device == "cpu" else node.free_gpus)]:
        return usable
    if device == "cpu":
        raise TandemError("no node of the cluster offers a CPU; start a worker node")
    if gpus := sum(node.gpus for node in nodes):
        raise TandemError(
            f"all {gpus} GPUs of the cluster are in use; stop what runs on them (see "
            "`ray status`), or try the network alone with --device cpu"
        )
    raise TandemError("no node of the cluster has a GPU; start one that has, or use --device cpu")


class Table:
    def __init__(self) -> None:
        self.failures = 0

    def add(self, what: str, where: str, verdict: str, text: str) -> None:
        self.failures += verdict == "FAILED"
        print(f"{what:<29} {where:<33} {verdict:<7} {text}", flush=True)


class ClusterChecks:
    def __init__(self, probes: ProbePool, table: Table, seconds: float) -> None:
        self._probes, self._table, self._seconds = probes, table, seconds
        self._broken: set[tuple[Node, Node]] = set()  # links, from the node that connects

    def run(self, nodes: list[Node], kv_transport: str | None) -> None:
        probes = self._probes
        nodes = self._start(nodes)
        if not nodes:
            return
        mooncake = kv_transport or self._choose_mooncake(nodes)
        within = [places for places in map(probes.places, nodes) if len(places) > 1]
        ring = [[Place(a), Place(b)] for a, b in zip(nodes, nodes[1:] + nodes[:1], strict=True)]
        if len(nodes) == 1:
            ring, text = [], "there is no other, so nothing is tried between nodes"
            self._table.add("node", nodes[0].address, "note", text)
        for node in nodes:
            self._check_channels(node, [other for other in nodes if other != node] or [node])

        per_node = None if probes.device == "cuda" else 1
        everywhere = [place for node in nodes for place in probes.places(node)[:per_node]]
        groups = within + (ring if len(nodes) > 2 else ring[:1])
        groups += [everywhere] * (len(nodes) > 1 and len(everywhere) > 2)
        if groups:
            tokens = " and of ".join(f"{count:,}" for count in STEP_TOKENS[probes.device])
            print(f"\nCollectives of {tokens} tokens, {WIDTH:,} wide: a decode step and a prompt.")
        for places in groups:
            self._check_collectives(places)

        if pairs := [places[:2] for places in within] + ring:
            print("\nKV blocks, from their export until they are in the receiver's pool.")
        for pair in pairs:
            self._check_transports(pair, mooncake)

    def _start(self, nodes: list[Node]) -> list[Node]:
        """Returns those whose probes work. All nodes start at once."""

        def has_started(node: Node) -> bool:
            try:
                self._probes.begin_opening(node)
            except TandemError as error:
                self._fail("node", node.address, f"{error}; {_ADVICE['start']}", [node])
                return False
            return True

        def describe(node: Node) -> dict[str, str]:
            return {"node": self._probes.open(node)}

        for node in nodes:
            self._probes.launch(node)
        return [
            node
            for node in list(filter(has_started, nodes))
            if self._try("node", "start", [Place(node)], partial(describe, node))
        ]

    def _choose_mooncake(self, nodes: Sequence[Node]) -> str:
        infos = {node.address: self._probes.infos(node)[0] for node in nodes}
        if lacking := [address for address, info in infos.items() if not info.has_mooncake]:
            self._table.add("mooncake", lacking[0], "note", "not installed, so it is not tried")
            return "auto"
        return "mooncake-rdma" if all(info.has_rdma for info in infos.values()) else "mooncake-tcp"

    def _check_channels(self, source: Node, targets: Sequence[Node]) -> None:
        """All at once, so that many broken links take no longer than one."""
        calls, times = {}, {}
        for target in targets:
            address: Any = self._probes[Place(target)].call(RankProbe.listen)
            calls[target] = self._probes[Place(source)].call(RankProbe.time_round_trip, address)
        deadline = time.monotonic() + self._seconds
        for target, call in calls.items():
            try:
                [times[target]] = wait_for_all([(source, call)], deadline - time.monotonic())
            except TandemError as error:
                self._broken.add((source, target))
                is_late = isinstance(error, ProbeTimeout)
                reason = f"no answer in {self._seconds:g} s" if is_late else error
                where = f"{source.address} to {target.address}"
                self._fail("rank channel", where, f"{reason}; {_ADVICE['channel']}", [])
        if times:
            slowest = max(times, key=times.__getitem__)
            text = f"round trip of {times[slowest] * 1e3:,.3f} ms"
            text += f", the slowest of {len(times)} from there" * (len(times) > 1)
            self._table.add("rank channel", f"{source.address} to {slowest.address}", "ok", text)

    def _check_collectives(self, places: Sequence[Place]) -> None:
        hosts = [place.node.address for place in places]
        on_cpu = "Gloo" if len(set(hosts)) > 1 else "shared memory"
        library = "NCCL" if self._probes.device == "cuda" else on_cpu

        def measure() -> dict[str, str]:
            token = self._call(places[0], RankProbe.create_rendezvous, hosts)
            calls = [
                (at.node, self._probes[at].call(RankProbe.time_collectives, token, rank, hosts))
                for rank, at in enumerate(places)
            ]
            by_rank, rows = wait_for_all(calls, self._seconds), {}
            for name in by_rank[0]:
                by_size = zip(*(timings[name] for timings in by_rank), strict=True)
                slowest = (max(each, key=lambda timing: timing.seconds) for each in by_size)
                rows[f"{name}, {library}"] = "; ".join(map(str, slowest))
            return rows

        self._try(f"collectives, {library}", library, places, measure)

    def _check_transports(self, pair: Sequence[Place], mooncake: str) -> None:
        def measure(setting: str, name: str, label: str) -> dict[str, str]:
            for seed in range(2):  # the first transfer also connects
                offer = self._call(pair[0], RankProbe.offer, setting, name, seed)
                timing = self._call(pair[1], RankProbe.pull, setting, name, offer)
                self._call(pair[0], RankProbe.release, setting, name, offer)
            return {label: str(timing)}

        has_ipc = self._probes.device == "cuda" and pair[0].node == pair[1].node
        names = ["cuda_ipc"] * has_ipc + ["mooncake"] * (mooncake != "auto") + ["object_store"]
        for name in names:
            setting, label = (mooncake, mooncake) if name == "mooncake" else ("auto", name)
            self._try(label, name, pair, partial(measure, setting, name, label))

    def _try(
        self, what: str, kind: str, places: Sequence[Place], measure: Callable[[], dict[str, str]]
    ) -> bool:
        """`measure` returns rows of the table, and `kind` picks the advice for a failure."""
        nodes, where = list(dict.fromkeys(place.node for place in places)), _describe(places)
        if self._broken.intersection(permutations(nodes, 2)):
            self._table.add(what, where, "note", "not tried, since a rank channel failed there")
            return False
        try:
            for node in nodes:
                self._probes.open(node)
            rows = measure()
        except TandemError as error:
            self._fail(what, where, f"{error}; {_ADVICE[kind]}", nodes)
            return False
        for name, text in rows.items():
            self._table.add(name, where, "ok", text)
        return True

    def _fail(self, what: str, where: str, text: str, stuck: Sequence[Node]) -> None:
        """Probes that may still be waiting for each other are replaced."""
        self._table.add(what, where, "FAILED", text)
        self._probes.stop(stuck)

    def _call(self, place: Place, method: Callable[..., Any], *arguments: object) -> Any:
        call = self._probes[place].call(method, *arguments)
        return wait_for_all([(place.node, call)], self._seconds)[0]


def _describe(places: Sequence[Place]) -> str:
    nodes = [node.address for node in dict.fromkeys(place.node for place in places)]
    if len(places) == 1:
        return nodes[0]
    if len(nodes) == 1:
        return f"{len(places)} ranks on {nodes[0]}"
    return " to ".join(nodes) if len(places) == 2 else f"{len(places)} ranks on {len(nodes)} nodes"
