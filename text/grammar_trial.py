"""A script that compiles the grammar on its input, and prints a line if it lives to the end.

It has less stack than the threads that will compile the grammar after it.
"""

import re
import resource
import sys
import threading

from llguidance import LLMatcher, LLTokenizer


def _compile(grammar: str) -> None:
    # Loading the model's tokenizer would take far longer. Any special token stands in for its own.
    grammar = re.sub(r"<\[\d+\]>", "<[256]>", grammar)
    LLMatcher(LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()
    print("survived")


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (int(sys.argv[1]),) * 2)
    resource.setrlimit(resource.RLIMIT_DATA, (1 << 30,) * 2)
    threading.stack_size(1 << 20)
    threading.Thread(target=_compile, args=(sys.stdin.buffer.read().decode(),)).start()
