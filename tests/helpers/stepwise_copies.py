"""Host tier copies that advance only when a test says so."""

from concurrent.futures import Future


class StepwiseCopies:
    """Takes the place of an engine's copier. A copy is made in two halves, in any order with the
    others, so that anything can happen in the middle of one."""

    def __init__(self, engine):
        host = engine.scheduler.kv_cache.host
        self.pool, host._copier = host._copier, self
        self.num_slots, self.block_bytes = self.pool.num_slots, self.pool.block_bytes
        self.pending = []  # the next half of each

    def copy(self, direction, blocks, slots):
        future, half = Future(), len(blocks) // 2

        def first_half():
            self.pool._copy_now(direction, blocks[:half], slots[:half])
            self.pending[self.pending.index(first_half)] = second_half

        def second_half():
            self.pending.remove(second_half)
            future.set_result(self.pool._copy_now(direction, blocks[half:], slots[half:]))

        self.pending.append(first_half)
        return future

    def wait_briefly(self, copies):
        pass

    def finish(self):
        while self.pending:
            self.pending[0]()
