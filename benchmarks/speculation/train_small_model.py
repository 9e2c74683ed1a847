"""Trains a small Llama on Python's standard library, for a GPU host with no published weights.

python -m benchmarks.speculation.train_small_model DIR [--seconds 45]

DIR also gets train.jsonl, the text, and prompts.jsonl, from files that the model has not seen.
"""

import argparse
import json
import random
import sysconfig
import time
from pathlib import Path
from typing import Any

from tokenizers import ByteLevelBPETokenizer

VOCAB, CONTEXT, BATCH, PROMPTS = 8192, 512, 32, 32


def read_sources() -> list[str]:
    paths = sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py"))
    own = [path for path in paths if not {"site-packages", "encodings"} & set(path.parts)]
    texts = [text for path in own if len(text := path.read_text(errors="replace")) > 6000]
    return random.Random(0).sample(texts, len(texts))


def train(tokens: list[int], seconds: float) -> Any:
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=VOCAB,
        hidden_size=512,
        intermediate_size=1536,
        num_hidden_layers=12,
        num_attention_heads=8,
        num_key_value_heads=4,
        max_position_embeddings=CONTEXT,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    model: Any = transformers.AutoModelForCausalLM.from_config(config).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    windows = torch.tensor(tokens, device="cuda").unfold(0, CONTEXT, 1)
    start, steps = time.monotonic(), 0
    while (progress := (time.monotonic() - start) / seconds) < 1:
        steps += 1
        optimizer.param_groups[0]["lr"] = 1e-3 * min(steps / 50, 1, 2 * (1 - progress))
        batch = windows[torch.randint(len(windows), (BATCH,), device="cuda")]
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    print(f"{steps} steps on {len(tokens):,} tokens; the last loss was {loss.item():.2f}")
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=45)
    options, texts = parser.parse_args(), read_sources()
    held_out, training = texts[:PROMPTS], texts[PROMPTS:]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(training, VOCAB, show_progress=False, special_tokens=["<end>"])
    tokens = [
        token for encoding in tokenizer.encode_batch(training) for token in [*encoding.ids, 0]
    ]
    train(tokens, options.seconds).save_pretrained(options.folder)
    tokenizer.save(str(options.folder / "tokenizer.json"))
    files = {
        "train.jsonl": [{"text": text} for text in training],
        "prompts.jsonl": [
            {"prompt": text[4000:4300].rpartition("\n")[0] or "#"} for text in held_out
        ],
    }
    for name, records in files.items():
        (options.folder / name).write_text("".join(json.dumps(r) + "\n" for r in records))


if __name__ == "__main__":
    main()
