"""Which actors a request goes to: by load, and by how much of its prompt each has cached."""

import math
import random
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tandem.cluster.ingress.actor_load import ActorLoad, PrefixHashes
from tandem.cluster.ingress.prompt_placement import best_for_prompt
from tandem.core.messages import ActorInfo, ActorStatus, PrefixSource, RoleName
from tandem.core.prefix_hash_set import PrefixChanges, apply_changes

_CANDIDATES = 16  # in a larger pool, so many are drawn at random, and so many for their cache
_CACHED_TOKEN_WEIGHT = 4  # of a cached token, in free ones: it saves both a slot and its prefill
_STEPS_AHEAD = 2  # of work, with which a prefill actor never waits for the next prompt
_ADAPTER_ROWS = 1 / 8  # of its rows, by which an actor that holds an adapter may be the busier


@dataclass(frozen=True)
class Route:
    """Where a request has been sent. It counts as load until its first token."""

    decode: ActorLoad
    prefill: ActorLoad | None
    tokens: int
    uncached: int
    work: int  # for the prefill actor; a step's at most, so that one long prompt holds up no other
    adapter: str = ""


class Router:
    def __init__(
        self,
        rng: random.Random,
        step_tokens: int,
        min_remote_prefill: int,
        replicas: int = 1,
        places_by_cost: bool = False,  # if not, prompts run on prefill actors while there are any
    ) -> None:
        self.places_by_cost = places_by_cost
        self.loads: dict[str, ActorLoad] = {}  # the actors that have answered and are alive
        self.serving: dict[RoleName, list[ActorLoad]] = {"prefill": [], "decode": []}
        # Actors by prefix hash. The garbage collector skips tuples of strings, and these are many.
        self._cached_on: dict[int, tuple[str, ...]] = {}
        self._rng = rng
        self._step_tokens = step_tokens
        self._min_remote_prefill = min_remote_prefill
        self._replicas = replicas  # of the ingress, which divide the prefill actors' time
        self._prefill_in_flight = 0  # `_counted_in_flight`, summed over the loads
        self._short_in_flight = 0  # the `work` of routes that take less than a step

    def add(self, info: ActorInfo, status: ActorStatus) -> None:
        load = ActorLoad(info, status)
        if info.layout.data > 1:
            load.siblings = [x for x in self.loads.values() if x.info.actor_id == info.actor_id]
        for sibling in load.siblings:
            sibling.siblings.append(load)
        self.loads[load.id] = load
        self._regroup()

    def update(self, actor: str, status: ActorStatus, changes: PrefixChanges | None = None) -> None:
        load = self.loads[actor]
        self._prefill_in_flight -= self._counted_in_flight(load)
        before, load.status, load.silent_seconds = load.status, status, 0
        self._prefill_in_flight += self._counted_in_flight(load)
        if (before.role, before.state) != (status.role, status.state):
            self._regroup()
        if changes:
            self._index_prefixes(load, changes)

    def forget_prefixes(self, actor: str) -> None:
        load = self.loads[actor]
        self._index_prefixes(load, dict.fromkeys(load.prefix_hashes, False))

    def second_passed(self) -> None:
        for load in self.loads.values():
            load.silent_seconds += 1
        self._regroup()

    def remove(self, actor: str) -> None:
        self.forget_prefixes(actor)
        load = self.loads.pop(actor)
        for sibling in load.siblings:
            sibling.siblings.remove(load)
        self._regroup()

    def add_route(
        self,
        decode: ActorLoad,
        prefill: ActorLoad | None,
        tokens: int,
        prefix_hashes: PrefixHashes,
        adapter: str = "",
    ) -> Route:
        uncached, work = tokens - (prefill or decode).cached_tokens(prefix_hashes), 0
        if prefill:
            work = min(uncached, tokens - decode.cached_tokens(prefix_hashes), self._step_tokens)
        self._count(route := Route(decode, prefill, tokens, uncached, work, adapter), 1)
        return route

    def remove_route(self, route: Route) -> None:
        self._count(route, -1)

    @property
    def prefill_is_full(self) -> bool:
        """Never under placement by cost, where a decode actor can take any prompt."""
        is_full = 0 < self._max_prefill_in_flight() <= self._prefill_in_flight
        return is_full and not self.places_by_cost

    def may_pass_long_prompts(self, prompt: int) -> bool:
        """Whether a prompt may go to prefill actors that are full of much longer ones."""
        is_short = 2 * prompt <= self._step_tokens
        return is_short and _STEPS_AHEAD * self._short_in_flight < self._max_prefill_in_flight()

    def is_local(self, prompt: int, prefix_hashes: PrefixHashes) -> bool:
        """Whether a decode actor is known to have so much of the prompt that it runs it."""
        digest, depth = prefix_hashes[-1] if prefix_hashes else (0, 0)
        is_cached = any(load.status.role == "decode" for load in self._holders(digest))
        return prompt - depth * is_cached < self._min_remote_prefill

    def place(
        self, prompt: int, max_length: int, prefix_hashes: PrefixHashes, adapter: str = ""
    ) -> tuple[ActorLoad | None, ActorLoad | None]:
        """A request's decode actor, and its prefill actor unless the first is to run the prompt."""
        if self.places_by_cost:
            return self._place_by_cost(prompt, max_length, prefix_hashes, adapter)
        decode = self.pick_decode(max_length, prefix_hashes, adapter)
        return decode, self.pick_prefill(prompt, prefix_hashes, decode, adapter)

    def pick_decode(
        self, max_length: int, prefix_hashes: PrefixHashes, adapter: str = ""
    ) -> ActorLoad | None:
        return _roomiest(self._decode_candidates(max_length, prefix_hashes, adapter))

    def pick_for_quarantine(self, max_length: int, prefix_hashes: PrefixHashes) -> ActorLoad | None:
        """Only first attention groups take suspects, so that no two run in one actor at once."""
        able = (load for load in self.serving["decode"] if not load.info.group)
        fitting = (load for load in able if load.info.endpoint.longest_request >= max_length)
        return _roomiest({load: load.cached_tokens(prefix_hashes) for load in fitting})

    def pick_prefill(
        self,
        prompt: int,
        prefix_hashes: PrefixHashes,
        decode: ActorLoad | None = None,
        adapter: str = "",
    ) -> ActorLoad | None:
        """The actor that would have the fewest tokens to compute, up to this prompt's end."""
        return _least_to_compute(self._prefill_candidates(prompt, prefix_hashes, decode, adapter))

    def find_prefix_source(
        self, prefix_hashes: PrefixHashes, decode: ActorLoad, prefill: ActorLoad | None
    ) -> PrefixSource | None:
        """The actor with the most of a prompt, if that is more than `decode` has. Of several, a
        decode actor, which also has the answer that it generated. `prefill` needs no asking."""
        for digest, depth in reversed(prefix_hashes):
            if digest in decode.prefix_hashes:
                break
            able = [x for x in self._holders(digest) if x.shares_kv_with(decode) and not x.is_late]
            if able:
                best = min(
                    able, key=lambda x: (x.status.role != "decode", x is not prefill, x.usage)
                )
                endpoint = best.info.endpoint
                blocks = depth // endpoint.fingerprint.block_size
                return None if best is prefill else PrefixSource(endpoint, blocks)
        return None

    def _place_by_cost(
        self, prompt: int, max_length: int, prefix_hashes: PrefixHashes, adapter: str
    ) -> tuple[ActorLoad | None, ActorLoad | None]:
        """An actor that lacks room would make the request wait for others to end."""
        if not (decodes := self._decode_candidates(max_length, prefix_hashes, adapter)):
            return None, None
        with_room = {d: n for d, n in decodes.items() if d.room >= prompt and not d.is_late}
        if not with_room and (roomiest := _roomiest(decodes)):
            with_room = {roomiest: decodes[roomiest]}
        local, decode = best_for_prompt(_one_of_each_actor(with_room, _roomiest), prompt)
        if self.serving["prefill"] and prompt - decodes[decode] >= self._min_remote_prefill:
            roomiest = _roomiest(decodes)
            if prefills := self._prefill_candidates(prompt, prefix_hashes, roomiest, adapter):
                prefills = _one_of_each_actor(prefills, _least_to_compute)
                remote, prefill = best_for_prompt(prefills, prompt)
                if remote < local:
                    return roomiest, prefill
        return decode, None

    def _decode_candidates(
        self, max_length: int, hashes: PrefixHashes, adapter: str
    ) -> dict[ActorLoad, int]:
        found = self._candidates(
            "decode", lambda load: load.info.endpoint.longest_request >= max_length, hashes
        )
        return _preferring_holders(found, adapter, lambda load: load.room >= max_length)

    def _prefill_candidates(
        self, prompt: int, hashes: PrefixHashes, decode: ActorLoad | None, adapter: str
    ) -> dict[ActorLoad, int]:
        """Those whose KV blocks `decode` can use."""

        def is_eligible(load: ActorLoad) -> bool:
            fits = load.info.endpoint.longest_request > prompt
            return fits and (decode is None or load.shares_kv_with(decode))

        found = self._candidates("prefill", is_eligible, hashes)
        return _preferring_holders(found, adapter, lambda load: load.backlog < self._step_tokens)

    def _candidates(
        self, role: RoleName, is_eligible: Callable[[ActorLoad], bool], prefix_hashes: PrefixHashes
    ) -> dict[ActorLoad, int]:
        """Each with the tokens of the prompt that it has cached."""
        pool = self.serving[role]
        drawn = pool if len(pool) <= _CANDIDATES else self._rng.choices(pool, k=_CANDIDATES)
        cached = dict.fromkeys(drawn, 0)
        for digest, depth in reversed(prefix_hashes):
            for load in self._holders(digest):
                if load.serves(role) and (load in cached or len(cached) < 2 * _CANDIDATES):
                    cached[load] = cached.get(load) or depth
        return {load: tokens for load, tokens in cached.items() if is_eligible(load)}

    def _max_prefill_in_flight(self) -> int:
        tokens = len(self.serving["prefill"]) * _STEPS_AHEAD * self._step_tokens
        return math.ceil(tokens / self._replicas)

    def _counted_in_flight(self, load: ActorLoad) -> int:
        """A decode actor that is frozen or out of blocks must not use up the others' shares."""
        if load.is_late:
            return 0
        if not load.status.report.waiting:
            return load.prefill_in_flight
        share = self._max_prefill_in_flight() / max(len(self.serving["decode"]), 1)
        return min(load.prefill_in_flight, math.ceil(share))

    def _count(self, route: Route, sign: int) -> None:
        for load in filter(None, (route.decode, route.prefill)):
            load.queued_tokens += sign * route.tokens
            if route.adapter:
                load.routed_adapters += Counter({route.adapter: sign})
        (route.prefill or route.decode).uncached_tokens += sign * route.uncached
        self._short_in_flight += sign * route.work * (route.work < self._step_tokens)
        if self.loads.get(route.decode.id) is route.decode:
            self._prefill_in_flight -= self._counted_in_flight(route.decode)
            route.decode.prefill_in_flight += sign * route.work
            self._prefill_in_flight += self._counted_in_flight(route.decode)

    def _regroup(self) -> None:
        for role in self.serving:
            self.serving[role] = [load for load in self.loads.values() if load.serves(role)]
        self._prefill_in_flight = sum(map(self._counted_in_flight, self.loads.values()))

    def _holders(self, digest: int) -> Iterator[ActorLoad]:
        return map(self.loads.__getitem__, self._cached_on.get(digest, ()))

    def _index_prefixes(self, load: ActorLoad, changes: PrefixChanges) -> None:
        apply_changes(load.prefix_hashes, changes)
        actor = load.id
        for digest, is_cached in changes.items():
            others = [other for other in self._cached_on.pop(digest, ()) if other != actor]
            if actors := (*others, actor) if is_cached else tuple(others):
                self._cached_on[digest] = actors


def _preferring_holders(
    cached: dict[ActorLoad, int], adapter: str, has_room: Callable[[ActorLoad], bool]
) -> dict[ActorLoad, int]:
    """Those that hold the adapter or some of the prompt, while a holder can take the request. So
    an adapter spreads only under load, and each actor's slots and steps have fewer."""
    if not (adapter and cached):
        return cached

    def requests(load: ActorLoad) -> int:
        return max(load.requests, load.attempts)

    least = min(map(requests, cached))
    holders = {
        load
        for load in cached
        if load.holds(adapter) and has_room(load) and not load.is_late
        if requests(load) <= least + _ADAPTER_ROWS * load.info.max_rows
    }
    return {load: n for load, n in cached.items() if load in holders or n} if holders else cached


def _roomiest(cached: dict[ActorLoad, int]) -> ActorLoad | None:
    return max(
        cached,
        key=lambda load: (not load.is_late, load.room + _CACHED_TOKEN_WEIGHT * cached[load]),
        default=None,
    )


def _least_to_compute(cached: dict[ActorLoad, int]) -> ActorLoad | None:
    """Of idle attention groups, one whose actor is not in the middle of a step."""

    def merit(load: ActorLoad) -> tuple[bool, int, int]:
        return not load.is_late, cached[load] - load.backlog, load.backlog - load.actor_backlog

    return max(cached, key=merit, default=None)


def _one_of_each_actor(
    cached: dict[ActorLoad, int], pick: Callable[[dict[ActorLoad, int]], ActorLoad | None]
) -> dict[ActorLoad, int]:
    """An actor's attention groups step at one pace, so their cost models cannot tell them apart."""
    if not any(load.siblings for load in cached):
        return cached
    actors: dict[str, dict[ActorLoad, int]] = {}
    for load, tokens in cached.items():
        actors.setdefault(load.info.actor_id, {})[load] = tokens
    return {load: cached[load] for load in map(pick, actors.values()) if load}
