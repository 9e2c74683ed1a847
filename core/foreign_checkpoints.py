"""Folders that Tandem cannot serve as they are, and how to make one that it can."""

from collections.abc import Iterable
from pathlib import Path

from tandem.core.errors import TandemError

ADAPTER_CONFIGS = ("adapter_config.json", "lora_config.json")  # PEFT's, and PaddleNLP's
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "lora_model_state.pdparams")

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


def refuse_adapter(model: str, folder: Path) -> None:
    """transformers would apply an adapter that lies beside its base, so the base alone is wrong."""
    names = [name for name in (*ADAPTER_CONFIGS, *_ADAPTER_WEIGHTS) if (folder / name).exists()]
    if not names:
        return
    has_base = (folder / "config.json").exists()
    raise TandemError(
        f"{model} holds a LoRA adapter ({', '.join(names)}), and Tandem serves only whole models. "
        f'With the adapter alone in a folder ADAPTER, run `python -c "{_MERGE}"`, and serve MERGED '
        "with the base as --tokenizer"
        + ". To serve the weights beside it as they are, move it away"
        * has_base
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
