"""Reads vLLM's --speculative-config. No draft changes an answer here, so tuning keys may pass."""

import os
from dataclasses import dataclass, replace

from tandem.commands.vllm_flags.flag import Flag
from tandem.commands.vllm_flags.rules import Section, Translation
from tandem.core.config import MAX_DRAFTS

_NGRAM = ("ngram", "[ngram]", "ngram_gpu")
_METHODS = "the method must be ngram, eagle3, or mtp for a model's MTP head"


@dataclass(frozen=True)
class SpeculativeConfig(Section):
    def apply(self, flag: Flag, out: Translation) -> None:
        if flag.is_empty:
            out.set(flag, "speculative", None)
            return
        members = dict(flag.members())
        method, model, count = (
            flag.member(key, members.pop(key, None))
            for key in ("method", "model", "num_speculative_tokens")
        )
        named = model if method.is_empty else method
        if named.text in _NGRAM:
            out.set(flag, "speculative", "ngram")
        elif method.text == "mtp" or method.text.endswith("_mtp"):
            out.set(flag, "speculative", "mtp")
            _set_head(model, out)
        elif method.text == "eagle3" or (method.is_empty and "eagle3" in model.text.lower()):
            out.set(flag, "speculative", "eagle3")
            if not model.is_empty:
                out.set(model, "mtp_weights", model.text)
        else:
            out.refuse(flag if named.is_empty else named, _METHODS, shows_value=True)
            return
        if isinstance(count.value, int) and count.value > MAX_DRAFTS:
            out.accept(count, f"lowered from {count.value} to Tandem's limit, {MAX_DRAFTS}")
            count = replace(count, value=MAX_DRAFTS)
        if not count.is_empty:
            out.set(count, count.name, count.value)
        super().apply(replace(flag, value=members), out)


def _set_head(model: Flag, out: Translation) -> None:
    if model.is_empty or model.text == out.model:
        return
    if os.path.exists(os.path.expanduser(model.text)):
        out.set(model, "mtp_weights", model.text)
    else:
        reason = "a head that is not MODEL's own must be a folder or a file here; download it first"
        out.refuse(model, reason, shows_value=True)
