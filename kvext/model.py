"""A loaded checkpoint and its page pool."""

import contextlib
import os
import sys
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray

from kvext import joint_calls
from kvext.arguments import batch_options
from kvext.checks import as_array, checked_flag, checked_int, checked_items, checked_type
from kvext.config import Config, config_for, device_of
from kvext.core import ModelCore
from kvext.disk.folder import checked_folder
from kvext.multimodal import MultiModalProcessor
from kvext.ops import devices
from kvext.runtime.device_check import usable_device
from kvext.runtime.runtime import CacheStats
from kvext.scheduling.background import Background
from kvext.scheduling.chat_calls import ChatCall, ChatReply, ChatRequest
from kvext.scheduling.chat_streams import AsyncChatStream, ChatStream
from kvext.scheduling.in_order import Result, results_in_order
from kvext.scheduling.score_pairs import scores_in_order
from kvext.search.padding import split_padding
from kvext.tensor import Tensor
from kvext.text.token_ids import TokenIds

Messages = str | Sequence[dict[str, Any]]
Tools = Sequence[dict[str, Any]] | None
ToolChoice = str | dict[str, Any] | None
Schema = dict[str, Any] | type | None


class Model:
    """Holds the weights, and the one pool of pages that all of the model's generators share.

    source    a Hugging Face or onnxruntime-genai folder, a GGUF file, a hub id, or a Config
    device    "auto" (the source's provider, else a GPU if there is one), "cpu", "cuda" or "cuda:N"
    dtype     "auto", or "float32" for reference precision, K/V included
    quantize  "int8" or "int4", to round the weights as they load; "auto" then means the CPU
    cache_dtype  "auto", or "int8" for K/V of about half the size

    `max_cache_bytes` caps the pool. With `prefix_cache`, pages once computed are used again.
    With `cache_dir`, they are also kept on disk, for other processes and later runs. They take up
    to `max_disk_bytes` there, or by default a tenth of the free space.
    A hub id may go on to a folder or a file, and `revision` is its branch, tag or commit.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | Config,
        device: str | torch.device = "auto",
        dtype: str | torch.dtype = "auto",
        quantize: str | None = None,
        max_cache_bytes: int | None = None,
        prefix_cache: bool = True,
        *,
        revision: str | None = None,
        cache_dtype: str = "auto",
        cache_dir: str | os.PathLike[str] | None = None,
        max_disk_bytes: int | None = None,
    ) -> None:
        if max_cache_bytes is not None:
            max_cache_bytes = checked_int("max_cache_bytes", max_cache_bytes, 1, sys.maxsize)
        prefix_cache = checked_flag("prefix_cache", prefix_cache)
        folder = checked_folder(cache_dir, max_disk_bytes, prefix_cache)
        checked_type("device", device, str | torch.device, "a string")
        devices.check_quantize(quantize)
        devices.check_cache_dtype(cache_dtype)
        reference_precision = devices.is_reference_precision(dtype)
        if device != "auto":
            device = usable_device(device)  # before anything is fetched
        description = config_for(source, revision).description
        device = device_of(description) if device == "auto" else device
        place = usable_device("cpu" if quantize and device == "auto" else device)
        self.core = ModelCore(
            description,
            place,
            reference_precision,
            quantize,
            max_cache_bytes,
            prefix_cache,
            cache_dtype,
            folder,
        )
        self._background = Background(self.core)

    @property
    def type(self) -> str:
        """The model's family, such as "llama"."""
        # onnxruntime-genai's scripts test for this spelling to decide how they tag an image.
        return "phi3v" if self.core.family == "phi3_v" else self.core.family

    @property
    def device_type(self) -> str:
        """Either "CPU" or "CUDA"."""
        return self.core.device.type.upper()

    @property
    def vocab_size(self) -> int:
        return self.core.vocab_size

    @property
    def context_length(self) -> int:
        """The most tokens that a row can hold."""
        return self.core.context_length

    def cache_stats(self) -> CacheStats:
        """Return `used_bytes`, `reserved_bytes`, `computed_tokens` and `disk_bytes`."""
        stats = self.core.runtime.stats()
        return replace(stats, disk_bytes=self.core.disk.n_bytes()) if self.core.disk else stats

    def flush_cache(self) -> None:
        """Return once all the pages that are due to be written to `cache_dir` are there."""
        if self.core.disk:
            self.core.disk.flush()

    def release_cache(self) -> None:
        """Hand back to the system every page that no generator holds, and the encoded images."""
        self.flush_cache()
        self.core.runtime.release_cache()
        self.core.vision.release_cache()

    def generate_next_tokens(self, generators: Iterable[joint_calls.SearchHolder]) -> None:
        """Act as `generate_next_token` on each of this model's generators, in one forward pass.

        If it raises, none of them has changed.
        """
        joint_calls.generate_next_tokens(self.core, generators)

    def append_tokens(
        self, generators: Iterable[joint_calls.SearchHolder], tokens: Iterable[Any]
    ) -> None:
        """Act as `generators[i].append_tokens(tokens[i])` for each i, and run them together.

        If it raises, none of them has changed.
        """
        joint_calls.append_tokens(self.core, generators, tokens)

    def create_multimodal_processor(self) -> MultiModalProcessor:
        """Return what turns a prompt and its images into inputs for `Generator.set_inputs`."""
        return MultiModalProcessor(self.core)

    def chat(
        self,
        messages: Messages,
        tools: Tools = None,
        tool_choice: ToolChoice = "auto",
        schema: Schema = None,
        max_new_tokens: int | None = None,
        stop: str | Iterable[str] | None = (),
        adapter: tuple[Any, str] | None = None,
        **options: Any,
    ) -> ChatReply:
        """Return the model's reply to messages in OpenAI's form, or to a string from the user.

        tools, tool_choice  as in OpenAI's API
        schema          a JSON schema or a pydantic class, which the reply's text then fits
        max_new_tokens  by default, the reply may fill the context
        adapter         a kvext.Adapters, and a name in it
        options         search options, such as `temperature`; also `reasoning_effort`,
                        `chat_template_kwargs`, `parallel_tool_calls`, `guidance` and `speculation`

        Calls from several threads or tasks run in one batch.
        """
        request = ChatRequest(
            messages, tools, tool_choice, schema, max_new_tokens, stop, adapter, options
        )
        stream = ChatStream(self._background, ChatCall(self.core, request, streams=False))
        for _ in stream:
            pass
        return stream.reply

    def stream_chat(
        self,
        messages: Messages,
        tools: Tools = None,
        tool_choice: ToolChoice = "auto",
        schema: Schema = None,
        max_new_tokens: int | None = None,
        stop: str | Iterable[str] | None = (),
        adapter: tuple[Any, str] | None = None,
        **options: Any,
    ) -> ChatStream:
        """Return a stream of the text that `chat` would give. Its `reply` has all the rest."""
        request = ChatRequest(
            messages, tools, tool_choice, schema, max_new_tokens, stop, adapter, options
        )
        return ChatStream(self._background, ChatCall(self.core, request, streams=True))

    async def achat(
        self,
        messages: Messages,
        tools: Tools = None,
        tool_choice: ToolChoice = "auto",
        schema: Schema = None,
        max_new_tokens: int | None = None,
        stop: str | Iterable[str] | None = (),
        adapter: tuple[Any, str] | None = None,
        **options: Any,
    ) -> ChatReply:
        """Act as `chat`, without blocking the event loop."""
        request = ChatRequest(
            messages, tools, tool_choice, schema, max_new_tokens, stop, adapter, options
        )
        prepare = partial(ChatCall, self.core, request.copied(), streams=False)
        stream = AsyncChatStream(self._background, prepare)
        async for _ in stream:
            pass
        return stream.reply

    def astream_chat(
        self,
        messages: Messages,
        tools: Tools = None,
        tool_choice: ToolChoice = "auto",
        schema: Schema = None,
        max_new_tokens: int | None = None,
        stop: str | Iterable[str] | None = (),
        adapter: tuple[Any, str] | None = None,
        **options: Any,
    ) -> AsyncChatStream:
        """Act as `stream_chat`, for `async for`, without blocking the event loop."""
        request = ChatRequest(
            messages, tools, tool_choice, schema, max_new_tokens, stop, adapter, options
        )
        prepare = partial(ChatCall, self.core, request.copied(), streams=True)
        return AsyncChatStream(self._background, prepare)

    def generate_many(
        self,
        prompts: Iterable[Any],
        max_new_tokens: int = 64,
        stop: str | Iterable[str] | None = (),
        *,
        guidance: tuple[str, Any] | None = None,
        speculation: Mapping[str, Any] | None = None,
        adapter: tuple[Any, str] | None = None,
        logprobs: int | None = None,
        **search_options: Any,
    ) -> Iterator[Result]:
        """Continue each prompt, with up to `batch_size` of them running at once.

        A prompt is a text, ids, or a dict of a "prompt" or "messages" and its own options.
        Prompts are read as they are needed. Results come in their order, and hold the new part's
        `tokens`, `text` and `stop_reason`. A bad prompt raises in its place in that order.
        """
        if isinstance(prompts, Tensor | np.ndarray | torch.Tensor):
            prompts = _unpadded(as_array("prompts", prompts), self.core.token_ids)
        items = checked_items("prompts", prompts, "a list of prompts")
        arguments = {
            "max_new_tokens": max_new_tokens,
            "stop": stop,
            "logprobs": logprobs,
            "guidance": guidance,
            "speculation": speculation,
            "adapter": adapter,
        }
        options = batch_options(self.core, arguments | search_options)
        return _raising(results_in_order(self.core, options, enumerate(items), stops_at_error=True))

    def score_many(self, pairs: Iterable[tuple[Any, Any]]) -> Iterator[NDArray[np.float32]]:
        """Yield the log-probabilities of each continuation's tokens, given its context.

        Both may be text or ids. Neighbouring pairs compute a context that they share only once.
        """
        return scores_in_order(self.core, checked_items("pairs", pairs, "a list of pairs"))

    def __reduce__(self) -> NoReturn:
        self.core.runtime.__reduce__()


def core_of(model: Model) -> ModelCore:
    """Return the model's core, after checking that the argument is a model."""
    checked_type("model", model, Model, "a kvext.Model")
    return model.core


def _unpadded(prompts: NDArray[Any], ids: TokenIds) -> Iterable[Any]:
    """Return the rows of a padded batch of ids, as `append_tokens` takes it, without padding."""
    if prompts.ndim != 2 or prompts.dtype.kind not in "iu" or not prompts.size:
        return prompts
    return [row.tokens for row in split_padding(prompts, len(prompts), ids)]


def _raising(results: Generator[Result | Exception, None, None]) -> Iterator[Result]:
    with contextlib.closing(results):
        for index, result in enumerate(results):
            if isinstance(result, Exception):
                raise type(result)(f"prompts[{index}]: {result}")
            yield result
