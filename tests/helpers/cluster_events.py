"""An answer of GET /cluster, and what both the live page and `tandem status` must make of it."""

NOW = 1.7e9  # far from the tests' own clock

ACTORS = {
    ("alive", "decode", "serving"),
    ("just-ready", "decode", "serving"),
    ("loading", "prefill", "starting"),
    ("killed", "decode", "dead"),
    ("frozen", "decode", "dead"),
    ("broken", "prefill", "failed"),
}
EVENTS = [  # oldest first
    "death long-dead it was killed",
    "drain old an operator asked",
    "switch alive prompts wait",
    "death killed it was killed",
    "replay killed 3 requests",
    "death frozen it was silent",
    "start failed broken no memory",
    "start loading too few",
    "constructor of a <i>later[/] release",
    "move alive burst 28 (and 14 earlier)",
    "watermark alive burst 29 (and 14 earlier)",
]


def eventful_cluster():
    def event(age, kind, actor, message, role="decode"):
        return {"time": NOW - age, "kind": kind, "actor": actor, "role": role, "message": message}

    def decision(age, kind, actor, reason):
        return {"time": NOW - age, "kind": kind, "actor": actor, "reason": reason}

    blocks = {"total": 100, "free": 70, "cached": 5, "used": 25}
    load = {"node": "n1", "pid": 1, "running": 2, "waiting": 1, "blocks": blocks}
    burst = [("move", "watermark")[n % 2] for n in range(30)]
    return {
        "time": NOW,
        "state": "awake",
        "actors": [
            {"id": name, "role": "decode", "state": "serving"} | load
            for name in ("alive", "frozen", "just-ready")
        ],
        "starting": [{"id": "loading", "role": "prefill"}, {"id": "just-ready", "role": "decode"}],
        "events": [
            event(301, "death", "long-dead", "it was killed"),
            event(200, "drain", "old", "an operator asked"),
            event(90, "death", "killed", "it was killed"),
            event(89, "replay", "killed", "3 requests"),
            event(80, "death", "frozen", "it was silent"),
            event(70, "start_failed", "broken", "no memory", "prefill"),
            event(60, "start", "loading", "too few", "prefill"),
            event(50, "constructor", "", "of a <i>later[/] release", ""),
        ],
        "decisions": [
            decision(200.001, "drain", "old", "an operator asked"),
            decision(100, "switch", "alive", "prompts wait"),
            decision(60.001, "start", "prefill", "too few"),
            *(decision(40 - n, kind, "alive", f"burst {n}") for n, kind in enumerate(burst)),
        ],
    }
