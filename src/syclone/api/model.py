"""`load` and `Model`: the entry points of the Python API."""

import functools
import logging
import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, overload

import numpy as np
from numpy.typing import NDArray

from syclone.api.constraints import MinimumLength, build_content_spec
from syclone.api.embedding import Embedding, get_pooling
from syclone.api.generation import Generation, Reply, parse_stop_strings
from syclone.api.inputs import InputProcessor, OutputHandlers
from syclone.api.sampling_defaults import read_default_sampling
from syclone.chat.output_parser import OutputFormat
from syclone.chat.processor import ChatProcessor, ChatPrompt
from syclone.chat.template import ChatTemplate
from syclone.devices import Device, DeviceInfo
from syclone.engine.config import LoadConfig
from syclone.engine.core import EngineCore, EngineStats
from syclone.engine.executor.pipeline import PipelineExecutor
from syclone.engine.executor.placement import assign_layers, format_memory_usage
from syclone.engine.request import LogitsOutput, Request
from syclone.errors import DeviceError, ModelError
from syclone.formats.gguf.file import GGUFFile
from syclone.loader.resolve import resolve_model
from syclone.models.architectures.registry import build_model
from syclone.models.decoder import DecoderModel
from syclone.tokenizer.tokenizer import Tokenizer
from syclone.utils.validation import check_number

type Messages = Iterable[Mapping[str, Any]]
type Prompt = str | Iterable[int] | ChatPrompt

_CHAT_PROMPT_OPTIONS = (
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "variables",
    "continue_final_message",
)
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DevicePlacement:
    """The part of a model that is on one device."""

    device: DeviceInfo
    layers: range
    memory: dict[str, int]
    """Bytes of `weights`, `cache` and `scratch`."""
    matmul: str
    """The preferred BLAS library for prefill, or `builtin`."""


def load(
    model: str | os.PathLike[str],
    device: str | Device | None = None,
    ctx_size: int | None = None,
    *,
    batch_size: int | None = None,
    sequences: int | Literal["auto"] = LoadConfig.sequences,
    cache_size: int | Literal["auto"] | None = None,
    cache_type: str = LoadConfig.cache_type,
    gpu_layers: int | None = None,
    threads: int | None = None,
    matmul: str | None = None,
) -> "Model":
    """Load a language model.

    Args:
        model: A GGUF file, a directory of safetensors, or a Hugging Face repository name.
        device: A backend or a device id. A list such as "a,b" splits the layers over devices.
        ctx_size: Maximum number of tokens in one sequence.
        batch_size: Maximum number of tokens in one step. The default is 512, or up to 2048 on
            devices where that is faster.
        sequences: Maximum number of sequences in one step, or "auto" for as many as memory allows.
        cache_size: Capacity in tokens of the KV cache that all sequences share, or "auto" for as
            much as memory allows. It is at least `ctx_size`.
        cache_type: "f16", or "q8_0", which nearly halves the cache at a small cost in accuracy.
        gpu_layers: Number of layers to place on GPUs. The rest run on the `cpu` backend.
        threads: Thread count of the `cpu` backend.
        matmul: The preferred BLAS library for prefill, or "builtin".
    """
    options = LoadConfig(
        device=device,
        ctx_size=ctx_size,
        batch_size=batch_size,
        sequences=sequences,
        cache_size=cache_size,
        cache_type=cache_type,
        gpu_layers=gpu_layers,
        threads=threads,
        matmul=matmul,
    )
    with GGUFFile(resolve_model(model)) as file:
        decoder, tokenizer = read_model(file)
        if ctx_size and ctx_size > decoder.context_length:
            _log.warning(
                "%s was trained for only %d tokens", file.path.name, decoder.context_length
            )
        elif ctx_size and ctx_size > decoder.max_default_context_length:
            _log.warning(
                "with ctx_size above %d, %s uses its long RoPE factors for short sequences too",
                decoder.max_default_context_length,
                file.path.name,
            )
        destination = ""
        try:
            runners = assign_layers(decoder, options)
            for runner in runners:
                destination = f" onto {runner.device.info.id} ({format_memory_usage(runner)})"
                runner.memory_plan.allocate_and_upload(file.release_pages)
        except DeviceError as error:
            raise DeviceError(f"cannot load {file.path}{destination}: {error}") from error
        return Model(file, tokenizer, PipelineExecutor(runners))


def read_model(file: GGUFFile) -> tuple[DecoderModel, Tokenizer]:
    """Build the decoder and the tokenizer of `file`, and check that their vocabularies agree."""
    decoder, tokenizer = build_model(file), Tokenizer(file)
    if len(tokenizer) > decoder.vocab_size:
        raise ModelError(
            f"{file.path}: the tokenizer has {len(tokenizer)} tokens, "
            f"but the model has only {decoder.vocab_size} embeddings"
        )
    return decoder, tokenizer


class Model:
    """A loaded model, created by `load`. It is thread-safe, and batches concurrent requests."""

    def __init__(self, file: GGUFFile, tokenizer: Tokenizer, executor: PipelineExecutor) -> None:
        self.path, self.tokenizer = file.path, tokenizer
        self.template = ChatTemplate(file, tokenizer)
        self.shares = [
            DevicePlacement(
                r.device.info, r.blocks, r.memory_plan.get_required_bytes(), r.matmul_name
            )
            for r in executor.runners
        ]
        """The placement on each device, in layer order."""
        self.device = self.shares[-1].device
        """The preferred device, if the model is split over several."""
        self.memory = {
            category: sum(placement.memory[category] for placement in self.shares)
            for category in self.shares[0].memory
        }
        """Bytes of `weights`, `cache` and `scratch`, summed over all devices."""
        self.ctx_size = executor.config.context_length
        self.batch_size = executor.config.max_batch_tokens
        self.sequences = executor.config.max_sequences
        self.vocab_size = executor.runners[0].decoder.vocab_size
        self.chat_processor = ChatProcessor(self.template, tokenizer, self.vocab_size)
        architecture = file.get_value("general.architecture", str)
        self._pooling_type = file.get_value(f"{architecture}.pooling_type", int, None)
        self.default_sampling = read_default_sampling(file)
        """The values of the sampling options that a call omits."""
        self._input_processor = InputProcessor(
            tokenizer, self.ctx_size, self.vocab_size, self.default_sampling
        )
        self._engine = EngineCore(executor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def healthy(self) -> bool:
        """Whether the model accepts requests. Never blocks."""
        return self._engine.is_healthy

    @property
    def failure(self) -> str | None:
        """The device error after which all requests are rejected, if one has occurred."""
        return self._engine.failure

    def close(self) -> None:
        """Free the device memory."""
        self._engine.close()

    def tokenize(
        self, text: str, add_special: bool = True, parse_special: bool = False
    ) -> list[int]:
        return self.tokenizer.encode(text, add_special, parse_special)

    def detokenize(self, ids: Iterable[int]) -> str:
        return self.tokenizer.decode(ids)

    def logits(
        self, ids: str | Iterable[int], *, first: int = 0, batch_size: int | None = None
    ) -> NDArray[np.float32]:
        """Return the logits at positions `first` and later, with shape (token_count, vocab_size).

        `batch_size` limits the tokens per step. With 1, they run through the decode kernels.
        """
        tokens = self._input_processor.encode_prompt(ids)
        check_number("first", first, 0, len(tokens), integer=True)
        batch_size = self.batch_size if batch_size is None else batch_size
        check_number("batch_size", batch_size, 1, self.batch_size, integer=True)
        output = LogitsOutput(first, np.empty((len(tokens) - first, self.vocab_size), np.float32))
        request = Request(tokens, len(tokens) + 1, max_chunk_size=batch_size, logits_output=output)
        try:
            self._engine.submit_request(request)
            self._engine.run_until_ready(request)
        finally:
            request.abort_requested = True  # Has an effect only after an exception.
        if request.error:
            raise request.error
        return output.values

    def generate(
        self,
        prompt: Prompt,
        max_tokens: int | None = None,
        *,
        seed: int | None = None,
        **options: Any,
    ) -> Generation:
        """Continue `prompt` until the model stops, `max_tokens` is reached or the context is full.

        `options` are those of `generate_choices`.
        """
        return next(self.generate_choices([prompt], [seed], max_tokens, **options))

    def generate_choices(
        self,
        prompts: Iterable[Prompt],
        seeds: Sequence[int | None],
        max_tokens: int | None = None,
        *,
        min_tokens: int = 0,
        stop: str | Iterable[str] | None = None,
        stop_token_ids: Collection[int] | None = None,
        json_schema: Mapping[str, Any] | None = None,
        grammar: str | None = None,
        regex: str | None = None,
        ignore_eos: bool = False,
        reuse_prefix: bool = False,
        **sampling: Any,
    ) -> Iterator[Generation]:
        """For each prompt, yield one generation per seed. Each is submitted when it is yielded.

        The content conforms to `json_schema`, the GBNF `grammar` or `regex`. It ends before the
        first `stop` string or token in `stop_token_ids` that follows the first `min_tokens` tokens.
        `reuse_prefix` enables prefix caching, which may change rounding. The remaining keyword
        arguments override the fields of `default_sampling`.
        """
        inputs, stops = self._input_processor, parse_stop_strings(stop)
        stop_ids = inputs.get_stop_ids(stop_token_ids, ignore_eos)
        content = build_content_spec(json_schema, grammar, regex)

        @functools.cache
        def get_raw_handlers() -> OutputHandlers:
            return OutputHandlers(self.chat_processor, OutputFormat(), content, stops)

        for prompt in prompts:
            if isinstance(prompt, ChatPrompt):
                tokens = inputs.encode_prompt(prompt.token_ids)
                handlers = OutputHandlers(prompt.processor, prompt.output_format, content, stops)
            else:
                tokens, handlers = inputs.encode_prompt(prompt), get_raw_handlers()
            max_length = inputs.get_max_length(len(tokens), max_tokens)
            max_count = math.inf if max_tokens is None else max_tokens
            check_number("min_tokens", min_tokens, 0, max_count, integer=True)
            shared_sampling = inputs.build_sampling(sampling, len(tokens))
            for seed in seeds:
                constraint = handlers.create_constraint()
                if min_tokens:
                    constraint = MinimumLength(min_tokens, stop_ids, self.vocab_size, constraint)
                request = Request(
                    tokens[:],
                    max_length,
                    sampling=replace(shared_sampling, seed=seed),
                    stop_ids=stop_ids,
                    reuse_prefix=reuse_prefix,
                    constraint=constraint,
                )
                yield Generation(
                    request,
                    self._engine,
                    self.tokenizer,
                    handlers.visible_special_ids,
                    stops,
                    handlers.create_parser(),
                    min_tokens,
                )

    @overload
    def chat(
        self, messages: Messages, *, stream: Literal[False] = False, **options: Any
    ) -> Reply: ...
    @overload
    def chat(self, messages: Messages, *, stream: Literal[True], **options: Any) -> Generation: ...
    def chat(self, messages: Any, *, stream: bool = False, **options: Any) -> Reply | Generation:
        """Generate the assistant's next message: a `Reply`, or a `Generation` if `stream` is set.

        `options` are those of `generate`, plus `tools`, `tool_choice`, `parallel_tool_calls`,
        `continue_final_message` and the template's `variables`. Prefix caching is on, unless a
        `seed` asks for a reproducible result.
        """
        options.setdefault("reuse_prefix", options.get("seed") is None)
        prompt_options = {key: options.pop(key) for key in _CHAT_PROMPT_OPTIONS if key in options}
        generation = self.generate(
            self.chat_processor.build_prompt(messages, **prompt_options), **options
        )
        return generation if stream else generation.build_reply(generation)

    def embed(self, prompt: str | Iterable[int]) -> NDArray[np.float32]:
        """Return the L2-normalized final hidden state, pooled by `pooling_type` (default: mean)."""
        return self.start_embedding(prompt).wait_for_result()

    def start_embedding(self, prompt: str | Iterable[int]) -> Embedding:
        """Submit an `embed` request without waiting, so that several prompts share a batch."""
        tokens = self._input_processor.encode_prompt(prompt)
        return Embedding(tokens, self._engine, get_pooling(self._pooling_type))

    def warm_up(self) -> None:
        """Compile and record the graphs of all batch sizes, so that no request waits for them."""
        self._engine.warm_up()

    def run_step(self) -> bool:
        """Advance all requests, for callers that only poll. Return False if none could run."""
        return self._engine.run_step()

    def get_stats(self) -> EngineStats:
        """Return the current request and page counts. Never blocks."""
        return self._engine.get_stats()
