"""Has the makers' libraries quantize small random models, and save them as they do for users.

    python -m tests.helpers.quantized.makers FOLDER [WRITER ...]

Each recipe gets a folder, with a copy in `unpacked/` as the same library dequantizes it. The
libraries patch torch and transformers, so each runs in a process of its own. Those are forks,
because most of the time goes to imports that they share.
"""

import gc
import importlib
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

from tests.helpers.quantized.makers.recipes import LIBRARIES, MODELS, PACKED, PACKERS, RECIPES

# Before torch and transformers are imported, which look at both.
sys.path.append(str(LIBRARIES))
os.environ.update(
    PATH=f"{os.environ['PATH']}:{LIBRARIES / 'bin'}",  # for ninja, with which Quark compiles
    CUDA_VISIBLE_DEVICES="",
    HF_HUB_OFFLINE="1",
    OMP_NUM_THREADS="1",  # a fork does not have its parent's threads
    TORCHDYNAMO_DISABLE="1",
    QUARK_DISABLE_COMPILE="1",
    GPTQMODEL_DISABLE_PACK_EXT="1",  # a faster packer, which it would have to compile
    GPTQMODEL_CPU_WORKERS="2",  # its default fails on two cores
)

from safetensors.torch import load_file, save_file

from tests.helpers.chat_tokenizer import add_tokenizer
from tests.helpers.quantized.checkpoint import UNPACKED, edit_tensors, vary_magnitudes
from tests.helpers.quantized.models import FORMATS, sample_matrix
from tests.helpers.tiny_models import edit_json, save_random_model

_HELD_IN_BFLOAT16 = re.compile("lm_head|kv_b_proj")  # even if they are stored quantized


def save_source(folder, family):
    save_random_model(folder, family, **MODELS[family])
    vary_magnitudes(folder)
    tensors = load_file(folder / "model.safetensors")
    edit_tensors(folder, {name: tensor.bfloat16() for name, tensor in tensors.items()})
    edit_json(folder / "config.json", dtype="bfloat16")
    add_tokenizer(folder)


def save_unpacked(source, folder, matrices):
    """The other tensors are the checkpoint's, since AWQ moves its scales into the norms."""
    assert any(".mlp." in module for module in matrices), "the MLPs or experts were passed over"
    stored = load_file(folder / "model.safetensors")
    tensors = {f"{module}.weight": weight.contiguous() for module, weight in matrices.items()}
    for name in load_file(source / "model.safetensors").keys() - tensors.keys():
        tensors[name] = stored[name].bfloat16()  # Tandem casts float16 likewise
    tensors |= {name: x.bfloat16() for name, x in tensors.items() if _HELD_IN_BFLOAT16.search(name)}
    (folder / UNPACKED).mkdir()
    shutil.copy(source / "config.json", folder / UNPACKED)
    save_file(tensors, folder / UNPACKED / "model.safetensors", {"format": "pt"})


def run_writer(writer, sources, output):
    library = importlib.import_module(f"{__package__}.{writer}")
    gc.freeze()  # they collect after every layer
    for name, recipe in RECIPES.items():
        if recipe.writer == writer:
            source, folder = sources / recipe.family, output / name
            shutil.rmtree(folder, ignore_errors=True)
            save_unpacked(source, folder, library.write(source, folder, **recipe.settings))
    for format in PACKERS.get(writer, ()):
        tensors = library.pack(FORMATS[format], *sample_matrix())
        tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
        save_file(tensors, output / PACKED.format(format))


def main(output, *writers):
    output = Path(output).absolute()
    output.mkdir(parents=True, exist_ok=True)
    gc.disable()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)  # where they leave logs
        os.environ["TORCH_EXTENSIONS_DIR"] = scratch
        for family in MODELS:
            save_source(Path(scratch, family), family)
        for writer in writers or dict.fromkeys(recipe.writer for recipe in RECIPES.values()):
            arguments = (writer, Path(scratch), output)
            child = multiprocessing.get_context("fork").Process(target=run_writer, args=arguments)
            child.start()
            child.join()
            if child.exitcode:
                sys.exit(f"the writer {writer} failed")


if __name__ == "__main__":
    main(*sys.argv[1:])
