"""An engine with the real scheduler and no model. A KV slot holds a hash of its token and of all
slots before it, and the next token and its logprob come from that. So one wrong slot shows."""

from collections import deque
from types import SimpleNamespace

from tandem.core.fingerprint import Fingerprint
from tandem.engine.adapter_manager import AdapterManager
from tandem.engine.engine import Engine
from tandem.engine.grammar_manager import GrammarManager
from tandem.engine.kv_cache.host_tier import HostTier
from tandem.engine.scheduler.output import ModelRunnerOutput, RowStatus
from tandem.engine.scheduler.scheduler import Scheduler
from tests.helpers.step_costs import size_steps

VOCAB, END, POISON = 40, 0, 41  # a step that runs POISON crashes


class Crash(Exception):
    pass


def slot_value(token, earlier):
    return hash((token, *earlier)) % 1_000_003


def expected_answer(request):
    tokens, slots, logprobs = list(request.tokens), [], []
    while True:
        slots.append(slot_value(tokens[len(slots)], slots))
        if len(slots) == len(tokens):
            tokens.append(slots[-1] % VOCAB)
            logprobs.append(float(slots[-1]))
            if tokens[-1] in request.end_tokens or len(tokens) == request.max_length:
                reason = "stop" if tokens[-1] in request.end_tokens else "length"
                return tokens[request.prompt_length :], logprobs, reason


class FakePool:
    layout = SimpleNamespace(block_bytes=1)

    def __init__(self, blocks, block_size):
        self.num_blocks, self.slots = blocks, [[-1] * block_size for _ in range(blocks)]

    def read(self, ids):
        return [list(self.slots[block]) for block in ids]

    def write(self, ids, data, heads=None):
        for block, values in zip(ids, data, strict=True):
            self.slots[block] = values


class FakeHostPool:
    block_bytes = 100 << 20  # so that a save has two blocks

    def __init__(self, pool, num_slots):
        self.pool, self.num_slots, self.slots = pool, num_slots, [None] * num_slots

    def _copy_now(self, direction, blocks, slots):
        for block, slot in zip(blocks, slots, strict=True):
            if direction == "save":
                [self.slots[slot]] = self.pool.read([block])
            else:
                self.pool.write([block], [list(self.slots[slot])])
        return 0.0


class FakeRunner:
    def __init__(self, limits, rng):
        self.limits, self.rng, self.rows, self.free = limits, rng, {}, deque()

    def apply(self, scheduler_output):
        for start in scheduler_output.starts:
            self.rows[start.row] = SimpleNamespace(
                request=start.request,
                tokens=list(start.tokens),
                computed=start.computed,
                blocks=list(start.blocks),
                state=start.state,
                status=RowStatus.RUNNING,
            )
        if scheduler_output.clear_free_list:
            self.free.clear()
        self.free.extend(scheduler_output.refill)

    def launch(self, pool, scheduler_output):
        self.apply(scheduler_output)
        rows = [(self.rows[row], count) for row, count in scheduler_output.entries]
        generated = [self.advance(pool, row, count) for row, count in rows]
        assert not any(generated[scheduler_output.sampled :])
        taken = [self.take_blocks(row) for row, _ in rows]
        output = ModelRunnerOutput(
            [
                [len(m), row.status, t, 0]
                for m, (row, _), t in zip(generated, rows, taken, strict=True)
            ],
            [[value % VOCAB for value in values] for values in generated],
            [[float(value) for value in values] for values in generated],
        )
        return lambda: output

    def advance(self, pool, row, count):
        size, generated = self.limits.block_size, []
        earlier = [value for block in row.blocks for value in pool.slots[block]][: row.computed]
        while count and row.status == RowStatus.RUNNING:
            if row.tokens[row.computed] == POISON:
                raise Crash
            earlier.append(value := slot_value(row.tokens[row.computed], earlier))
            pool.slots[row.blocks[row.computed // size]][row.computed % size] = value
            row.computed, count = row.computed + 1, count - 1
            if row.computed == len(row.tokens):
                generated.append(value)
                if not self.append(row, value):
                    break
        return generated

    def append(self, row, value):
        """Whether the row goes on in this step."""
        row.tokens.append(value % VOCAB)
        if row.tokens[-1] in row.request.end_tokens:
            row.status = RowStatus.STOPPED
        elif len(row.tokens) == row.request.max_length:
            row.status = RowStatus.AT_LENGTH
        return row.status == RowStatus.RUNNING and self.rng.random() >= 0.3  # a right draft

    def take_blocks(self, row):
        if row.status not in (RowStatus.RUNNING, RowStatus.PAUSED):
            return 0
        positions = min(len(row.tokens) + self.limits.width - 1, row.request.max_length - 1)
        columns = sum(self.limits.table_parts)
        need = max(self.limits.blocks_for(positions) * columns - len(row.blocks), 0)
        row.status = RowStatus.RUNNING if need <= len(self.free) else RowStatus.PAUSED
        taken = [self.free.popleft() for _ in range(need if need <= len(self.free) else 0)]
        row.blocks += taken
        return len(taken)


class HybridRunner(FakeRunner):
    """For windows and states. A row that reads one wrong slot writes and says only garbage."""

    def launch(self, pool, step):
        for state in (start.state for start in step.starts):
            if state and state.source:
                pool.write(state.running, pool.read(state.source))
        return super().launch(pool, step)

    def advance(self, pool, row, count):
        generated = []
        while count and row.status == RowStatus.RUNNING:
            chunk = range(row.computed, min(row.computed + count, len(row.tokens)))
            value = self.run_chunk(pool, row, chunk)
            row.computed, count = chunk.stop, count - len(chunk)
            if row.computed == len(row.tokens):
                generated.append(value)
                if not self.append(row, value):
                    break
        return generated

    def run_chunk(self, pool, row, chunk):
        """As in a real layer, all its slots are written before any is read."""
        if POISON in row.tokens[chunk.start : chunk.stop]:
            raise Crash
        values = vars(row).setdefault("values", [])
        while len(values) < chunk.stop:
            values.append(slot_value(row.tokens[len(values)], values))
        for table, block, slot, position in self.slots(row, lambda _: chunk):
            pool.slots[block][slot] = table, values[position]

        def seen(window):
            return range(max(chunk.start + 1 - window, 0) if window else 0, chunk.stop)

        is_right = all(pool.slots[b][s] == (t, values[p]) for t, b, s, p in self.slots(row, seen))
        if state := row.state:
            before = [[(part, values[chunk.start - 1])] for part in range(len(state.running))]
            is_right &= not chunk.start or [s[:1] for s in pool.read(state.running)] == before
            for end, blocks in ((chunk.stop, state.running), *state.snapshots):
                for part, block in enumerate(blocks if end - 1 in chunk else ()):
                    pool.slots[block][0] = part, is_right and values[end - 1]
        for _, block, slot, _ in () if is_right else self.slots(row, lambda _: chunk):
            pool.slots[block][slot] = -1
        return values[chunk.stop - 1] + (not is_right)

    def slots(self, row, positions_for):
        size, columns, column = self.limits.block_size, sum(self.limits.table_parts), 0
        for group in self.limits.groups:
            for _ in range(group.tables):
                for position in positions_for(group.window):
                    part, slot = divmod(position % size, size // group.parts)
                    block = row.blocks[position // size * columns + column + part]
                    assert block >= 0
                    yield column, block, slot, position
                column += group.parts


def fake_engine(limits, blocks, rng, ratio=1.0, overlap=False, target=9.0, host_slots=0):
    fingerprint = Fingerprint(limits.block_size, "", "", "", "", "", "")
    scheduler, pool = Scheduler(limits, blocks, ratio), FakePool(blocks, limits.block_size)
    runner_type = FakeRunner if scheduler.kv_cache.groups.keep_all_tokens else HybridRunner
    runner, grammars = runner_type(limits, rng), GrammarManager(lambda: None)
    adapters = AdapterManager(None, runner, scheduler.waiting, None)
    engine = Engine(scheduler, runner, pool, fingerprint, overlap, grammars, adapters, None)
    size_steps(engine, target)
    if host_slots:
        scheduler.kv_cache.host = HostTier(scheduler.pool, FakeHostPool(pool, host_slots))
    return engine
