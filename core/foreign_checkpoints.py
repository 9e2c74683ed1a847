"""Folders that Tandem cannot serve as they are, and how to make one that it can."""

from collections.abc import Iterable
from pathlib import Path

from tandem.core.errors import TandemError

PEFT_CONFIG, PEFT_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
ADAPTER_CONFIGS = (PEFT_CONFIG, "lora_config.json")  # the second is PaddleNLP's
ADAPTER_PICKLE = "adapter_model.bin"
_ADAPTER_WEIGHTS = (PEFT_WEIGHTS, ADAPTER_PICKLE, "lora_model_state.pdparams")

_MERGE = (
    "from peft import AutoPeftModelForCausalLM as M; "
    "M.from_pretrained('ADAPTER').merge_and_unload().save_pretrained('MERGED')"
)
# A file at a time, so it needs one shard's memory. safetensors refuses tensors that share theirs.
_CONVERT = (
    "import glob, torch; from safetensors.torch import save_file; "
    "[save_file({k: v.contiguous().clone() for k, v in "
    "torch.load(f, 'cpu', weights_only=True).items()}, f[8:-3] + 'safetensors') "
    "for f in glob.glob('pytorch_model*.bin')]"
)
_CONVERT_ADAPTER = (
    "import torch; from safetensors.torch import save_file; "
    f"save_file(torch.load('{ADAPTER_PICKLE}', 'cpu', weights_only=True), '{PEFT_WEIGHTS}')"
)


def refuse_adapter(model: str, folder: Path) -> None:
    """transformers would apply an adapter that lies beside its base, so the base alone is wrong."""
    names = [name for name in (*ADAPTER_CONFIGS, *_ADAPTER_WEIGHTS) if (folder / name).exists()]
    if not names:
        return
    has_base = (folder / "config.json").exists()
    need = "a whole model is needed here" if PEFT_CONFIG in names else f"there is no {PEFT_CONFIG}"
    raise TandemError(
        f"{model} holds a LoRA adapter ({', '.join(names)}), but {need}. "
        f'With the adapter alone in a folder ADAPTER, run `python -c "{_MERGE}"`, and use MERGED '
        "with the base as --tokenizer"
        + ". To use the weights beside it as they are, move it away"
        * has_base
    )


def refuse_adapter_pickle(folder: Path) -> None:
    if (folder / ADAPTER_PICKLE).exists():
        raise TandemError(
            f"{folder} has its weights in {ADAPTER_PICKLE}, a pickle that Tandem does not read. "
            f'To convert them to safetensors, run `python -c "{_CONVERT_ADAPTER}"` in that folder'
        )


def refuse_torch_pickles(location: str | Path, paths: Iterable[Path]) -> None:
    """For a model that has no weights in a format that Tandem reads."""
    names = sorted(path.name for path in paths if path.match("pytorch_model*.bin"))
    if not names:
        return
    more = f" and {len(names) - 1:,} more such files" if len(names) > 1 else ""
    place = "that folder"
    if not isinstance(location, Path):
        place = f"the folder that `hf download {location} --local-dir FOLDER` makes, and serve that"
    raise TandemError(
        f"{location} has its weights in {names[0]}{more}, a pickle that Tandem does not read. "
        f'To convert them to safetensors, run `python -c "{_CONVERT}"` in {place}'
    )


def refuse_gguf(location: str | Path, paths: Iterable[Path]) -> None:
    """For a model that has no weights in a format that Tandem reads."""
    if names := sorted(path.name for path in paths if path.suffix.lower() == ".gguf"):
        raise TandemError(
            f"{location} has its weights in GGUF ({names[0]}), which Tandem does not read; serve "
            "the model's safetensors, in AWQ, GPTQ or FP8, or in bfloat16 with --quantization"
        )
