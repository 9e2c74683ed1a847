"""Top logprobs in the form in which an engine sends them."""

import struct


def pack_top(top):
    return b"".join(struct.pack("<if", token, logprob) for token, logprob in top)
