"""A checkpoint's tensors that its model does not use. Most mean that it is another model."""

import re
from collections.abc import Iterable, Mapping

from tandem.core.errors import TandemError
from tandem.models.loader.stored_tensor import WEIGHT_TYPES, StoredTensor
from tandem.models.loader.weight_mapping import hf_name

# State that follows from config.json, or that only training reads.
_BUFFER = re.compile(
    r".*\.(rotary_(pos_)?emb\.(inv_freq|cos_cached|sin_cached)"
    r"|position_ids|moe_statics\.expert_usage|_extra_state)"
)
_HEAD_PREFIXES = ("model.mtp_", "model.mtp.")
# Reinforcement learning trains one beside a policy, but a reward model has one too.
_VALUE_HEAD_PREFIXES = ("model.value_head.", "model.v_head.")
_HEAD_LAYER = re.compile(r"model\.layers\.(\d+)\.eh_proj\.weight")  # which no real layer has
_LORA = re.compile(r"\.lora_(embedding_)?[AB]\b")
_MAX_NAMES = 4  # in a message


def is_buffer(tensor: StoredTensor) -> bool:
    is_note = "." not in tensor.name and tensor.dtype not in WEIGHT_TYPES  # such as a step count
    return is_note or bool(_BUFFER.fullmatch(hf_name(tensor.name)))


def refuse_adapter_tensors(tensors: Iterable[StoredTensor]) -> None:
    """A model saved with its adapter attached has other names for its own weights too, so this
    comes before any of them is missed."""
    for tensor in tensors:
        if _LORA.search(tensor.name):
            raise TandemError(
                f"{tensor.path} holds a LoRA adapter ({tensor.name}) among a model's weights; save "
                "the adapter by itself, or merge it with PEFT's merge_and_unload()"
            )


def refuse_unused(
    unused: Mapping[str, StoredTensor],
    skipped_layers: Iterable[int],
    is_generator: bool,
    harmless: Iterable[str],
) -> None:
    """Buffers, heads and names with a `harmless` start pass. The keys are the model's names."""
    if bias := unused.get("lm_head.bias"):
        raise TandemError(f"{bias.path} has {bias.name}, which is not supported")
    value_head = [
        tensor for name, tensor in unused.items() if name.startswith(_VALUE_HEAD_PREFIXES)
    ]
    if value_head and not is_generator:
        raise TandemError(
            f"{value_head[0].path} has {value_head[0].name}, and architectures in config.json "
            "names no class that generates, so this looks like a reward model; if it does "
            "generate, name its ...ForCausalLM class there"
        )
    head_layers = [match[1] for name in unused if (match := _HEAD_LAYER.fullmatch(name))]
    layers = (f"model.layers.{i}." for i in (*head_layers, *skipped_layers))
    passing = (*_HEAD_PREFIXES, *_VALUE_HEAD_PREFIXES, *layers, *harmless)
    names = sorted(n for n, t in unused.items() if not (n.startswith(passing) or is_buffer(t)))
    if not names:
        return
    first, *others = (unused[name] for name in names[:_MAX_NAMES])
    rest = f", nor {', '.join(tensor.name for tensor in others)}" if others else ""
    rest += f" and {len(names) - _MAX_NAMES:,} more" if len(names) > _MAX_NAMES else ""
    raise TandemError(
        f"{first.path} has {first.name}, but config.json implies no such tensor{rest}. Use the "
        "config.json that was saved with these weights, or take out the tensors if the model is "
        "meant to run without them"
    )
