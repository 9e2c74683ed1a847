"""The class `LLM`."""

import asyncio
import gc
import logging
import operator
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, Self, TypeVar

from pydantic import ValidationError
from tqdm.auto import tqdm

from tandem.core.config import EngineConfig
from tandem.core.errors import RequestError, TandemError, first_validation_error, short_repr
from tandem.core.interrupts import deferred_interrupt
from tandem.core.request import Request
from tandem.core.sampling_params import SamplingParams
from tandem.core.stats import DraftCounts
from tandem.engine.engine import Engine
from tandem.engine.reload import locate_checkpoint, spec_for
from tandem.engine.setup import load_engine
from tandem.engine.spec_resolution import prepare_spec
from tandem.llm.adapters import AdapterCache, LoRARequest
from tandem.llm.local_engine import LocalEngine
from tandem.llm.outputs import RequestOutput, completion_output, request_output
from tandem.media.connector import MediaContext, remote_attachments
from tandem.models.loader.named_tensors import NamedTensors
from tandem.text.chat.messages import ChatOptions, Message, attachments
from tandem.text.input_processor import InputProcessor
from tandem.text.output_processor import OutputProcessor

logger = logging.getLogger(__name__)

# Text, token ids, or {"prompt_token_ids": ids}.
Prompt = str | Sequence[int] | Mapping[str, Sequence[int]]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = LoRARequest | Sequence[LoRARequest | None] | None
UseTqdm = bool | Callable[..., Any] | None  # None: at a terminal or in a notebook
Item = TypeVar("Item")

_WAKE_UP_TAGS = ("weights", "kv_cache", "scheduling")


class LLM:
    """`settings` are the fields of EngineConfig: the flags of `tandem serve`, with underscores.
    Calls from several threads run one at a time."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        settings = {"enable_sleep_mode": True} | settings
        config = EngineConfig.checked(model=os.fspath(model), **settings)
        if (groups := config.data_parallel_size) > 1:
            raise TandemError(
                f"data_parallel_size is {groups}, but LLM has one attention group; use "
                "tensor_parallel_size with enable_expert_parallel, or `tandem serve`"
            )
        self._launch = self._spec = spec = prepare_spec(config)  # the second names the last files
        self._renderer = spec.renderer()
        self._input_processor = InputProcessor(
            self._renderer, config.tool_call_parser, spec.config, spec.config.request_seeds()
        )
        engine = load_engine(spec)
        if engine.warning:
            logger.warning("%s", engine.warning)
        self._limits = self._renderer.limits(engine.longest_request)
        self._open: LocalEngine | None = LocalEngine(engine)
        self._adapters: AdapterCache | None = AdapterCache(spec, engine.adapters)
        self._lock = threading.Lock()
        self._has_weights = self._are_weights_in_files = True
        self.weight_version = 0  # the number of updates so far

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: UseTqdm = None,
        lora_request: Adapters = None,
    ) -> list[RequestOutput]:
        """One result per prompt, in order. A bad prompt raises before any of them runs."""
        items: Any = prompts
        if isinstance(items, str | Mapping) or (len(items) and isinstance(items[0], Integral)):
            items = [items]
        requests = _make_requests(self._completion_request, items, sampling_params, "prompts")
        return self._run(requests, None, use_tqdm, lora_request)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        use_tqdm: UseTqdm = None,
        lora_request: Adapters = None,
    ) -> list[RequestOutput]:
        """Like `generate`, for one conversation or several, through the model's chat template."""
        chats: Any = [messages] if messages and isinstance(messages[0], Mapping) else messages
        options = _with_tools(
            ChatOptions(
                chat_template_kwargs=dict(chat_template_kwargs or {}),
                mm_processor_kwargs=dict(mm_processor_kwargs or {}),
            ),
            {"tools": tools or [], "tool_choice": tool_choice},
        )

        def make_request(chat: Conversation, params: SamplingParams) -> Request:
            return self._chat_request([Message(**message) for message in chat], options, params)

        requests = _make_requests(make_request, chats, sampling_params, "messages")
        return self._run(requests, options, use_tqdm, lora_request)

    def draft_counts(self) -> DraftCounts:
        """What speculation has done in all calls so far."""
        return self._engine.scheduler.drafts

    def update_weights(self, weights: str | os.PathLike[str] | NamedTensors) -> int:
        """From a folder, a Hugging Face name, or all the model's tensors by name. It wakes the
        engine, and returns the new `weight_version`. After an error nothing has changed."""
        with self._idle_engine() as engine:
            if isinstance(weights, str | os.PathLike):
                spec = spec_for(locate_checkpoint(os.fspath(weights), self._launch), self._launch)
                engine.weights.check(spec)
                engine.weights.load(spec)
                self._spec, self._are_weights_in_files = spec, True
            else:
                engine.weights.load_tensors(weights, self._spec)
                self._are_weights_in_files = False
            engine.weights.settle(keeps_new=True)
            self._has_weights = True
            self.weight_version += 1
            return self.weight_version

    def sleep(self, level: int = 1) -> None:
        """Frees the device's weights and KV cache. Level 1 keeps the weights in host memory."""
        if level not in (1, 2):
            raise TandemError(f"level is {short_repr(level)}; give 1 to keep the weights, or 2")
        if not self._launch.config.enable_sleep_mode:
            raise TandemError("this LLM was made with enable_sleep_mode=False")
        with self._idle_engine() as engine:
            engine.weights.sleep(keeps_weights=level == 1)
            self._has_weights &= level == 1

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Any of vLLM's `tags` wakes everything. After level 2 it reads the last files again; if
        the weights came from tensors, it leaves the waking to `update_weights`."""
        if unknown := [tag for tag in tags or () if tag not in _WAKE_UP_TAGS]:
            raise TandemError(f"tags has {short_repr(unknown[0])}, not one of {_WAKE_UP_TAGS}")
        with self._idle_engine() as engine:
            if self._has_weights and engine.weights.is_asleep:
                engine.weights.wake_up()
            elif self._are_weights_in_files and not self._has_weights:
                digests = engine.weights.load(spec := replace(self._spec))
                self.weight_version += digests != self._spec.digests()
                self._spec = spec
            else:
                return
            engine.weights.settle(keeps_new=True)
            self._has_weights = True

    def is_sleeping(self) -> bool:
        return self._engine.weights.is_asleep

    def reset_prefix_cache(self) -> bool:
        """Always True, which in vLLM means that it has worked."""
        with self._idle_engine() as engine:
            engine.scheduler.reset_caches()
        return True

    def close(self) -> None:
        """Frees all memory, and ends any other ranks' processes."""
        with self._lock:
            self._open = self._adapters = None
        gc.collect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _engine(self) -> Engine:
        return self._local.engine

    @property
    def _local(self) -> LocalEngine:
        if self._open is None:
            raise TandemError("this LLM is closed; make a new one")
        return self._open

    @contextmanager
    def _idle_engine(self) -> Iterator[Engine]:
        with self._lock, deferred_interrupt():
            self._local.finish_copies()
            yield self._engine

    def _completion_request(self, prompt: Prompt, params: SamplingParams) -> Request:
        return self._input_processor.completion(_text_or_ids(prompt), params, self._limits)

    def _chat_request(
        self, messages: list[Message], options: ChatOptions, params: SamplingParams
    ) -> Request:
        media, found = self._input_processor.media, attachments(messages)
        media_context = MediaContext()
        if remote_attachments(found):
            media.check(found, options.mm_processor_kwargs)
            with ThreadPoolExecutor(1) as thread:  # the caller's may have an event loop already
                media_context = thread.submit(asyncio.run, media.download(found)).result()
        return self._input_processor.chat(messages, options, params, self._limits, media_context)

    def _run(
        self,
        requests: list[Request],
        chat: ChatOptions | None,
        use_tqdm: UseTqdm,
        lora_request: Adapters,
    ) -> list[RequestOutput]:
        processor, renderer = self._input_processor, self._renderer
        tools = chat.active_tools if chat else []
        for request in requests:
            processor.check(request, "tools" if tools else "structured_outputs")
        adapters = _per_prompt(lora_request, len(requests), "lora_request")
        tool_format = processor.tool_format if tools else None
        markers = processor.markers if tool_format else frozenset() if chat else None
        with self._lock:
            self._require_awake()
            assert self._adapters
            prompts = [
                replace(request, adapter=digest).choices(request.params.n)
                for request, digest in zip(requests, self._adapters.digests(adapters), strict=True)
            ]
            outputs = {
                each.id: OutputProcessor(
                    each, renderer.tokenizer, markers, None, renderer.reasoning
                )
                for choices in prompts
                for each in choices
            }
            with _progress_bar(use_tqdm, len(outputs)) as on_finished:
                self._local.run(prompts, outputs, on_finished)
            version = self.weight_version
        new_parser = partial(tool_format.parser, tools, True) if tool_format else lambda: None
        results = []
        for choices in prompts:
            completions = [
                completion_output(n, outputs[c.id], new_parser()) for n, c in enumerate(choices)
            ]
            first = choices[0]
            results.append(request_output(first.tokens, outputs[first.id], completions, version))
        return results

    def _require_awake(self) -> None:
        if self.is_sleeping():
            can_wake = self._has_weights or self._are_weights_in_files
            remedy = "wake_up" if can_wake else "update_weights, since level 2 has kept no weights"
            raise TandemError(f"this LLM is asleep; call {remedy}")


@contextmanager
def _progress_bar(use_tqdm: UseTqdm, total: int) -> Iterator[Callable[[OutputProcessor], None]]:
    """Yields what to call with each answer."""
    is_off = None if use_tqdm is None else not use_tqdm
    make = use_tqdm if callable(use_tqdm) else partial(tqdm, disable=is_off)
    with make(total=total, desc="Generating", unit="answer") as bar:
        tokens = 0

        def on_finished(output: OutputProcessor) -> None:
            nonlocal tokens
            tokens += len(output.ids)
            bar.set_postfix_str(f"{tokens:,} tokens", refresh=False)
            bar.update()

        yield on_finished


def _with_tools(options: ChatOptions, tools: Mapping[str, Any]) -> ChatOptions:
    try:
        return ChatOptions.model_validate({**dict(options), **tools})
    except ValidationError as error:
        field, reason = first_validation_error(error)
        raise RequestError(field, f"{field} {reason}") from None


def _make_requests(
    make: Callable[[Item, SamplingParams], Request],
    items: Sequence[Item],
    params: Params,
    name: str,
) -> list[Request]:
    """In a batch, an error says which of the argument `name` is at fault."""
    params = SamplingParams() if params is None else params
    all_params = _per_prompt(params, len(items), "sampling_params")
    requests = []
    for index, pair in enumerate(zip(items, all_params, strict=True)):
        try:
            requests.append(make(*pair))
        except RequestError as error:
            place = f" (in {name}[{index}])" if len(items) > 1 else ""
            raise type(error)(error.field, error.message + place) from None
    return requests


def _text_or_ids(prompt: Prompt) -> str | list[int]:
    try:
        ids = prompt["prompt_token_ids"] if isinstance(prompt, Mapping) else prompt
        return ids if isinstance(ids, str) else list(map(operator.index, ids))
    except (KeyError, TypeError):
        raise RequestError("prompt", "prompt must be text or a list of token ids") from None


def _per_prompt(given: Any, count: int, name: str) -> Sequence[Any]:
    if isinstance(given, str) or not hasattr(given, "__len__"):
        return [given] * count
    if len(given) != count:
        raise RequestError(name, f"{len(given)} {name} for {count} prompts")
    return given
