"""The launches on a Ray cluster: their records in its key-value store, and what they have left."""

import hashlib
import json
import time
from contextlib import suppress
from dataclasses import asdict, fields

import ray

from tandem.cluster.common import ray_compat
from tandem.cluster.common.names import CONTROLLER_NAMESPACE, NAMESPACE, launch_of
from tandem.cluster.controller.placement import list_groups, remove_groups
from tandem.cluster.controller.policy.rolling_update import LaunchRecord

_ABANDONED_SECONDS = 30  # with no controller; an ingress replica would have started another


def save_record(record: LaunchRecord) -> None:
    """It is never deleted, or a replica that was frozen could bring its launch back."""
    ray_compat.kv_put(f"launch/{record.id}", json.dumps(asdict(record)).encode(), NAMESPACE)


def load_record(launch: str) -> LaunchRecord | None:
    if (saved := ray_compat.kv_get(f"launch/{launch}", NAMESPACE)) is None:
        return None
    known = {field.name for field in fields(LaunchRecord)}
    return LaunchRecord(**{k: v for k, v in json.loads(saved).items() if k in known})


def launch_ids() -> set[str]:
    """Those that have a controller, a worker or a placement group."""
    names = [*_controllers(), *ray_compat.actor_names(NAMESPACE), *list_groups()]
    return set(filter(None, map(launch_of, names)))


def launch_id_for(deployment: str, new_id: str) -> str:
    """That of the launch that serves this deployment already, if one does. When a config is
    deployed again after a failed update, Serve builds it anew but keeps its running replicas."""
    key = f"built/{hashlib.sha256(deployment.encode()).hexdigest()}"
    known = (ray_compat.kv_get(key, NAMESPACE) or b"").decode()
    record = load_record(known) if known in launch_ids() else None
    if record and record.phase in ("serving", "paused"):
        return known
    ray_compat.kv_put(key, new_id.encode(), NAMESPACE)
    return new_id


def remove_launch(launch: str) -> None:
    """Kills its controller and its workers, and frees what they had reserved."""
    for namespace in (CONTROLLER_NAMESPACE, NAMESPACE):
        for name in ray_compat.actor_names(namespace):
            if launch_of(name) == launch:
                with suppress(ValueError):  # it has just died
                    ray.kill(ray.get_actor(name, namespace))
    remove_groups(launch, lambda _: True)


class OtherLaunches:
    """One controller's view of the others. The calls block."""

    def __init__(self, own: str) -> None:
        self._own = own
        self._controller_seen_at: dict[str, float] = {}
        self.records: list[LaunchRecord] = []

    def refresh(self, may_remove_unrecorded: bool) -> None:
        """Also removes abandoned launches. One from before there were records has had no
        controller since this one was deployed, but its ingress may still be serving."""
        now, seen_at, records = time.monotonic(), self._controller_seen_at, []
        controllers, workers = _controllers(), ray_compat.actor_names(NAMESPACE)
        for launch in (launch_ids() | seen_at.keys()) - {self._own}:
            if launch in controllers or launch not in seen_at:
                seen_at[launch] = now
            record = load_record(launch)
            if now - seen_at[launch] > _ABANDONED_SECONDS and (record or may_remove_unrecorded):
                remove_launch(launch)
                del seen_at[launch]
            else:
                names = [name for name in workers if launch_of(name) == launch]
                records.append(record or _infer_record(launch, names))
        self.records = records


def _infer_record(launch: str, workers: list[str]) -> LaunchRecord:
    nodes = set()
    for name in workers:
        with suppress(ValueError):  # it has just died
            if process := ray_compat.find_actor_process(ray.get_actor(name, NAMESPACE)):
                nodes.add(process[0])
    return LaunchRecord(launch, 0, "serving", len(workers), tuple(nodes))


def _controllers() -> list[str]:
    return ray_compat.actor_names(CONTROLLER_NAMESPACE)
