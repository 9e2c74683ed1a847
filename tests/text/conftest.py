"""Small tokenizers of the kinds that SmolLM2's does not cover."""

import io
import json

import pytest
import sentencepiece
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

CORPUS = ["the quick brown fox jumps over the lazy dog", "Hello world, hello there!"] * 20


@pytest.fixture(scope="session")
def piece_folder(tmp_path_factory):
    """A SentencePiece model alone, trained as Llama's was: with bytes for what it lacks."""
    folder, model = tmp_path_factory.mktemp("pieces"), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=330,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    added = {"330": {"content": "<|end|>", "special": True}, "331": {"content": "<think>"}}
    config = {
        "bos_token": "<s>",
        "eos_token": {"content": "<|end|>"},
        "added_tokens_decoder": added,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="session")
def metaspace_folder(tmp_path_factory):
    """A tokenizer.json in SentencePiece's style, with truncation left on from training."""
    folder = tmp_path_factory.mktemp("metaspace")
    pieces = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁Helowrd", "▁w", "▁H"]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, [("▁", "w"), ("▁", "H")], byte_fallback=True))
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    tokenizer.enable_truncation(4)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
