"""One loaded model, which turns requests into events."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import ExitStack, closing
from typing import Any

import syclone
from syclone.api.embedding import Embedding
from syclone.api.generation import Generation, Token, parse_stop_strings
from syclone.chat.messages import normalize_messages
from syclone.chat.prefix_template import PrefixTemplate, RolePrefixes
from syclone.chat.processor import ChatProcessor, ChatPrompt
from syclone.errors import ContextLengthError, InputError
from syclone.server.events import (
    ChoiceDelta,
    ChoiceResult,
    EmbeddingResult,
    Event,
    GenerationResult,
    StreamDelta,
    StreamEnd,
    StreamStart,
    TokenBytes,
    Usage,
)
from syclone.server.metrics import ModelMetrics
from syclone.server.requests import (
    Conversation,
    EmbeddingRequest,
    GenerationOptions,
    GenerationRequest,
    InferenceRequest,
    RawPrompt,
)
from syclone.server.workers.engine_thread import EngineThread
from syclone.server.workers.protocol import ModelInfo

_MIN_CHARACTER_LIMIT = 500_000
_MAX_CHARACTERS_PER_TOKEN = 32
"""Text that exceeds both limits is rejected untokenized, as tokenizing would stall streams."""
_LONG_TEXT = "a " * (1 << 16)


class ServedModel:
    """Loads `source` with the `syclone.load` arguments `load_options`, and starts its engine.

    For chat requests, `default_grammar` is the GBNF that applies if they have no constraint of
    their own, and `role_prefixes` replaces the model's template.
    """

    def __init__(
        self,
        source: str,
        load_options: dict[str, Any],
        metrics: ModelMetrics,
        default_grammar: str | None = None,
        role_prefixes: RolePrefixes | None = None,
    ) -> None:
        model = self.model = syclone.load(source, **load_options)
        self._metrics, self._default_grammar = metrics, default_grammar
        self._chat_processor = model.chat_processor
        self._chat_stops: list[str] = []
        if role_prefixes:
            template = PrefixTemplate(role_prefixes, model.tokenizer)
            self._chat_processor = ChatProcessor(template, model.tokenizer, model.vocab_size)
            self._chat_stops = [role_prefixes.user.strip()]
        self._warm_up()
        is_file = os.path.isfile(source)
        self.info = ModelInfo(
            name=model.path.stem if is_file else os.path.basename(os.path.normpath(source)),
            loaded_at=int(time.time()),
            devices=[f"{s.device.name} ({s.device.id})" for s in reversed(model.shares)],
            context_length=model.ctx_size,
            max_sequences=model.sequences,
        )
        self.engine = EngineThread(model)

    def run_request(self, request: InferenceRequest) -> AsyncGenerator[Event, None]:
        if isinstance(request, EmbeddingRequest):
            return self._run_embedding(request)
        return self._run_generation(request)

    def _warm_up(self) -> None:
        """Do the one-time work that would otherwise delay the first requests."""
        model = self.model
        if model.tokenizer.stop_ids:
            model.chat_processor.grammar_compiler.get_token_trie()
            self._chat_processor.grammar_compiler.get_token_trie()
        # The first long text builds the tokenizer's full merge table, which holds the GIL.
        model.tokenize(_LONG_TEXT)
        if model.device.is_gpu:  # Only on a GPU does compilation take far longer than inference.
            model.warm_up()
        list(model.generate([0] * min(2, model.ctx_size), 3, ignore_eos=True))

    async def _run_generation(self, request: GenerationRequest) -> AsyncGenerator[Event, None]:
        engine, start_time = self.engine, time.perf_counter()
        include_logprobs = request.include_logprobs
        with ExitStack() as cleanup:
            cleanup.callback(engine.notify_engine)
            generations = await engine.submit_group(self._submit_generations(request))
            running = {cleanup.enter_context(closing(g)): i for i, g in enumerate(generations)}
            cleanup.callback(lambda: self._metrics.record_usage(_count_usage(request, generations)))
            echoes = [""] * len(generations)
            if request.echo:
                echoes = await asyncio.to_thread(self._build_echoes, request)
            outputs: list[list[Token]] = [[] for _ in generations]
            if request.stream:
                yield StreamStart(self.info.name, echoes)
            await engine.wait_for_any(running)
            self._metrics.first_token_seconds.observe(time.perf_counter() - start_time)
            while True:
                deltas = []
                for generation, index in list(running.items()):
                    tokens = generation.poll_tokens()
                    finish_reason = generation.finish_reason
                    if not request.stream:
                        outputs[index] += tokens
                    elif tokens or finish_reason:
                        data = _get_token_bytes(generation, tokens) if include_logprobs else {}
                        deltas.append(ChoiceDelta(index, tokens, data, finish_reason))
                    if finish_reason:
                        del running[generation]
                if deltas:
                    yield StreamDelta(deltas)
                if not running:
                    break
                await engine.wait_for_any(running)

        def build_choice(generation: Generation, echo: str, tokens: list[Token]) -> ChoiceResult:
            scored_tokens = tokens if include_logprobs else []
            token_bytes = _get_token_bytes(generation, scored_tokens)
            return ChoiceResult(echo, generation.build_reply(tokens), scored_tokens, token_bytes)

        usage = _count_usage(request, generations)
        if request.stream:
            yield StreamEnd(usage)
        else:
            choices = await asyncio.to_thread(list, map(build_choice, generations, echoes, outputs))
            yield GenerationResult(self.info.name, choices, usage)

    async def _run_embedding(self, request: EmbeddingRequest) -> AsyncGenerator[Event, None]:
        with ExitStack() as cleanup:
            cleanup.callback(self.engine.notify_engine)
            embeddings = await self.engine.submit_group(self._submit_embeddings(request))
            for embedding in embeddings:
                cleanup.callback(embedding.close)
            vectors = []
            for embedding in embeddings:
                await self.engine.wait_for_any([embedding])
                vectors.append(embedding.wait_for_result())
                if request.dimensions not in (None, len(vectors[0])):
                    raise InputError(f"dimensions must be {len(vectors[0])} for this model")
        usage = Usage(sum(embedding.prompt_tokens for embedding in embeddings))
        self._metrics.record_usage(usage)
        yield EmbeddingResult(self.info.name, vectors, usage)

    def _submit_embeddings(self, request: EmbeddingRequest) -> Iterator[Embedding]:
        self._check_text_length(request.prompts)
        yield from map(self.model.start_embedding, request.prompts)

    def _submit_generations(self, request: GenerationRequest) -> Iterator[Generation]:
        choice_count, seed = request.choices_per_prompt, request.seed
        seeds = [None if seed is None else seed + index for index in range(choice_count)]
        prompts: Iterable[ChatPrompt | list[int]]
        if isinstance(request.input, Conversation):
            prompts = [self._build_chat_prompt(request.input)]
            options = self._apply_chat_defaults(request.options)
        else:
            self._check_text_length(request.input)
            prompts, options = map(self._tokenize_raw_prompt, request.input), request.options
        yield from self.model.generate_choices(prompts, seeds, **options)

    def _build_echoes(self, request: GenerationRequest) -> list[str]:
        """Return the prompt text of each choice."""
        prompts = [""] if isinstance(request.input, Conversation) else request.input
        texts = (p if isinstance(p, str) else self.model.detokenize(p) for p in prompts)
        return [text for text in texts for _ in range(request.choices_per_prompt)]

    def _build_chat_prompt(self, conversation: Conversation) -> ChatPrompt:
        # Normalizing first rejects an image as unsupported, and not as too long.
        messages = normalize_messages(conversation.messages)
        self._check_text_length([str((messages, conversation.tools))])
        return self._chat_processor.build_prompt(
            messages,
            conversation.tools,
            conversation.tool_choice,
            conversation.parallel_tool_calls,
            conversation.template_variables,
            continue_final_message=conversation.continue_final_message,
        )

    def _apply_chat_defaults(self, options: GenerationOptions) -> GenerationOptions:
        options = options.copy()
        options["stop"] = [*parse_stop_strings(options.get("stop")), *self._chat_stops]
        if "json_schema" not in options and "regex" not in options:
            options.setdefault("grammar", self._default_grammar)
        return options

    def _check_text_length(self, prompts: list[RawPrompt]) -> None:
        ctx_size = self.model.ctx_size
        length = max((len(prompt) for prompt in prompts if isinstance(prompt, str)), default=0)
        if length > max(_MIN_CHARACTER_LIMIT, _MAX_CHARACTERS_PER_TOKEN * ctx_size):
            raise ContextLengthError(
                f"a prompt of {length} characters exceeds the context length of {ctx_size} tokens"
            )

    def _tokenize_raw_prompt(self, prompt: RawPrompt) -> list[int]:
        """The client has applied its own template, so the text may contain control tokens."""
        if not isinstance(prompt, str):
            return prompt
        ids = self.model.tokenize(prompt, parse_special=True)
        has_duplicate_bos = self.model.tokenizer.adds_bos and ids[1:2] == ids[:1]
        return ids[1:] if has_duplicate_bos else ids


def _count_usage(request: GenerationRequest, generations: list[Generation]) -> Usage:
    first_choices = generations[:: request.choices_per_prompt]
    return Usage(
        prompt_tokens=sum(generation.prompt_tokens for generation in first_choices),
        completion_tokens=sum(generation.completion_tokens for generation in generations),
        cached_tokens=sum(generation.cached_tokens for generation in first_choices),
    )


def _get_token_bytes(generation: Generation, tokens: Iterable[Token]) -> TokenBytes:
    ids = {id for token in tokens for id in (token.id, *dict(token.top))}
    return {id: generation.get_token_bytes(id) for id in ids}
