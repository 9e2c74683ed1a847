"""Refuses a pickle that would take far more time, memory or stack to load than its size."""

import pickletools

_MAX_PARTS = 1000  # of a tuple and all that it holds; a tensor's description has about 30
_STORES = {"PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"}
_LOADS = {"GET", "BINGET", "LONG_BINGET"}
_CHANGES = {"APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "BUILD"}
_MARK = -1


def check_pickle(data: bytes) -> None:
    """Raises ValueError. The unpickler makes its memo as long as the highest index. And hashing a
    tuple visits all its parts, shared ones again and again, with no limit on the depth."""
    stack: list[int] = []  # the parts of each object
    memo: dict[int, int] = {}
    for opcode, index, position in pickletools.genops(data):
        if opcode.name in _STORES:
            if (index := len(memo) if index is None else index) > len(data):
                raise ValueError(f"a memo index of {index:,}")
            memo[index] = stack[-1]
        elif opcode.name in _LOADS:
            stack.append(memo[int(index or 0)])
        elif opcode.name == "MARK":
            stack.append(_MARK)
        else:
            operands = _pop_operands(stack, opcode)
            parts = operands[-1] if opcode.name in _CHANGES else 1 + sum(operands)
            if parts > _MAX_PARTS:
                raise ValueError(f"an object at byte {position:,} has over {_MAX_PARTS:,} parts")
            stack += [parts] * len(opcode.stack_after)


def _pop_operands(stack: list[int], opcode: pickletools.OpcodeInfo) -> list[int]:
    """From the top of the stack down."""
    operands, count = [], len(opcode.stack_before)
    if pickletools.markobject in opcode.stack_before:
        count = opcode.stack_before.index(pickletools.markobject)
        while (top := stack.pop()) != _MARK:
            operands.append(top)
    return operands + [stack.pop() for _ in range(count)]
