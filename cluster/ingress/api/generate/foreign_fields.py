"""The request fields of other servers that would change the answer. None of them is ignored.

Any field that is neither here nor ours is ignored, as clients expect.
"""

from collections.abc import Mapping
from typing import NamedTuple

from tandem.cluster.ingress.api.json_encoding import Json
from tandem.core.errors import RequestError, short_repr

# Each means what our field does.
SAMPLING_ALIASES = {
    "max_new_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "max_tokens_to_sample": "max_tokens",
    "n_predict": "max_tokens",
    "num_predict": "max_tokens",
    "min_new_tokens": "min_tokens",
    "no_stop_trim": "include_stop_str_in_output",
    "random_seed": "seed",
    "sampling_seed": "seed",
    "stop_sequences": "stop",
    "stopping_strings": "stop",
    "truncate": "truncate_prompt_tokens",
}
# Each with its key in `structured_outputs`.
CONSTRAINT_ALIASES = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "json_schema": "json",
    "regex": "regex",
    "ebnf": "grammar",
    "grammar": "grammar",
}


class Unsupported(NamedTuple):
    neutral: tuple[object, ...] = ()  # the values at which it changes nothing
    advice: str = ""


def unsupported(names: str, *neutral: object, advice: str = "") -> dict[str, Unsupported]:
    return dict.fromkeys(names.split(), Unsupported(neutral, advice))


def refuse_unsupported(fields: Json, table: Mapping[str, Unsupported]) -> None:
    for name, (neutral, advice) in table.items():
        if name in fields and fields[name] not in neutral:
            message = f"{name} is not supported; got {short_repr(fields[name])}"
            raise RequestError(name, f"{message}; {advice}" if advice else message)


def is_marked_to_continue(message: object) -> bool:
    """`prefix` is DeepSeek's and Mistral's mark, and `partial` Qwen's and Kimi's."""
    if not isinstance(message, dict) or message.get("role") != "assistant":
        return False
    return True in (message.get("prefix"), message.get("partial"))


def of_other_dialects(path: str) -> dict[str, Unsupported]:
    """The fields that change the answer in another dialect than that of `path`."""
    return {
        name: Unsupported(neutral, f"it is a field of {other}")
        for other, fields in _DIALECT_FIELDS.items()
        for name, neutral in fields.items()
        if name not in _DIALECT_FIELDS[path]
    }


_DIALECT_FIELDS: dict[str, dict[str, tuple[object, ...]]] = {  # each with its neutral values
    "/v1/chat/completions": {
        "add_generation_prompt": (True,),
        "continue_final_message": (False,),
        "logprobs": (False,),
        "n": (1,),
        "parallel_tool_calls": (True,),
        "prompt_logprobs": (),
        "response_format": ({"type": "text"},),
    },
    "/v1/responses": {
        "instructions": ("",),
        "parallel_tool_calls": (True,),
        "previous_response_id": ("",),
        "text": ({}, *({"verbosity": level} for level in ("low", "medium", "high"))),
    },
    "/v1/messages": {"output_config": ({},), "output_format": (), "system": ("",)},
}

_NO_ADAPTERS = "load the adapter under a name, and give that as model"
_OUR_FILTERS = "the filters are top_k, top_p, min_p and top_n_sigma"
_OUR_PENALTIES = "use repetition_penalty, frequency_penalty or presence_penalty"

UNSUPPORTED = {
    # Adapters
    **unsupported("lora_path lora_request adapter_id adapters lora", "", [], advice=_NO_ADAPTERS),
    # Constraints
    **unsupported("structural_tag", advice="use tools, or a grammar in structured_outputs"),
    **unsupported("guided_whitespace_pattern", advice="JSON is generated on one line"),
    **unsupported("format", "", advice="use response_format"),
    **unsupported("grammar_string", "", advice="use grammar in structured_outputs"),
    **unsupported("regex_pattern", "", advice="use regex in structured_outputs"),
    **unsupported("banned_strings", [], advice="use bad_words"),
    **unsupported("bad_words_ids suppress_tokens", [], advice="use bad_token_sequences"),
    # Lengths and stop rules
    **unsupported("max_length max_gen_len max_time", advice="use max_tokens"),
    **unsupported("min_length", 0, advice="use min_tokens"),
    **unsupported("stop_regex", "", [], advice="use stop, with plain strings"),
    **unsupported("stop_sequence stop_strings stop_words", "", [], advice="use stop"),
    **unsupported("eos_token_id", advice="use stop_token_ids"),
    **unsupported("ban_eos_token", False, advice="use min_tokens or ignore_eos"),
    **unsupported("repetition_detection", advice=_OUR_PENALTIES),
    # Sampling
    **unsupported("use_beam_search", False),
    **unsupported("num_beams beam_width length_penalty", 1),
    **unsupported("num_return_sequences", 1, advice="use n"),
    **unsupported("typical_p typical tfs tfs_z", 1, advice=_OUR_FILTERS),
    **unsupported("top_a mirostat mirostat_mode xtc_probability", 0, advice=_OUR_FILTERS),
    **unsupported("dynatemp_range epsilon_cutoff eta_cutoff", 0, advice=_OUR_FILTERS),
    **unsupported("repeat_penalty rep_pen", 1, advice=_OUR_PENALTIES),
    **unsupported("no_repeat_ngram_size dry_multiplier", 0, advice=_OUR_PENALTIES),
    **unsupported("logits_processors custom_logit_processor", []),
    # The prompt
    **unsupported("input_ids", advice="send token ids as the prompt of /v1/completions"),
    **unsupported("prompt_embeds input_embeds"),
    **unsupported("suffix input_suffix input_prefix", ""),
    **unsupported("documents", [], advice="put them into a message"),
    **unsupported("chat_template", advice="start the server with --chat-template"),
    **unsupported("images image_data", [], advice="put each into a message, as an image_url part"),
    **unsupported("media_io_kwargs", {}, advice="use mm_processor_kwargs"),
    **unsupported("think", advice="use enable_thinking"),
    **unsupported(
        "assistant_prefix response_prefix",
        "",
        advice="end with an assistant's message, and set continue_final_message",
    ),
    **unsupported("functions", [], advice="use tools"),
    **unsupported("function_call", "none", "auto", advice="use tool_choice"),
    **unsupported("web_search_options", advice="Tandem runs no tools, and the client's own work"),
    # The response
    **unsupported("audio"),
    **unsupported("modalities", ["text"]),
    **unsupported("logprob_token_ids", [], advice="use top_logprobs"),
    **unsupported("n_probs return_logprob", 0, advice="use logprobs"),
    **unsupported("separate_reasoning spaces_between_special_tokens", True),
    **unsupported("kv_transfer_params ec_transfer_params", advice="Tandem moves KV by itself"),
    # Envelopes around other fields
    **unsupported(
        "extra_body generation_config nvext options parameters sampling_params vllm_xargs",
        {},
        advice="put its fields at the top of the body",
    ),
}
