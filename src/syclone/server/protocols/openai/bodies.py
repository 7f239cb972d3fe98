"""Parses OpenAI request bodies, with the extensions of llama.cpp and vLLM."""

from typing import Annotated, Any, Literal, cast, override

from pydantic import Field

from syclone.engine.config import MAX_CONTEXT_LENGTH
from syclone.errors import InputError
from syclone.server.protocols.json_body import JsonObject, RequestBody
from syclone.server.protocols.openai import unsupported_fields
from syclone.server.protocols.openai.structured_outputs import StructuredOutputFields
from syclone.server.requests import (
    Conversation,
    EmbeddingRequest,
    GenerationOptions,
    GenerationRequest,
    RawPrompt,
)

MAX_CHOICES = 128
MAX_EMBEDDING_INPUTS = 2048

_FIELD_ALIASES = {
    "n_predict": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "n_cmpl": "n",
    "repetition_penalty": "repeat_penalty",
}
_MINUS_ONE_VALUES = {
    "seed": None,
    "max_tokens": None,
    "top_k": 0,
    "repeat_last_n": MAX_CONTEXT_LENGTH,
}
"""The meaning of -1 in each field, as in llama.cpp and vLLM."""
_DISABLED_FILTERS = {"top_k": 0, "top_p": 1, "min_p": 0}


class GenerationBody(StructuredOutputFields):
    """The fields that chat and text completions share. The engine validates those typed `Any`."""

    stream: bool = False
    stream_options: JsonObject = Field(default_factory=dict)
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Any = None
    min_tokens: Any = None
    stop: Any = None
    stop_token_ids: Any = None
    seed: int | None = None
    logit_bias: JsonObject = Field(default_factory=dict)
    temperature: Any = None
    top_k: Any = None
    top_p: Any = None
    min_p: Any = None
    repeat_penalty: Any = None
    frequency_penalty: Any = None
    presence_penalty: Any = None
    repeat_last_n: Any = None
    ignore_eos: bool = False
    cache_prompt: bool | None = None
    best_of: int | None = None

    @classmethod
    @override
    def _normalize_fields(cls, fields: JsonObject) -> JsonObject:
        fields = super()._normalize_fields(fields)
        aliased = {name: fields[alias] for alias, name in _FIELD_ALIASES.items() if alias in fields}
        if "repetition_penalty" in fields and "repeat_penalty" not in fields:
            aliased["repeat_last_n"] = -1  # vLLM's penalty counts the whole sequence.
        fields = aliased | fields
        return fields | {
            name: value for name, value in _MINUS_ONE_VALUES.items() if fields.get(name) == -1
        }

    @property
    def include_usage(self) -> bool:
        return self.stream_options.get("include_usage") is True

    def _build_options(self, max_tokens: Any, top_logprobs: int | None) -> GenerationOptions:
        if self.best_of not in (None, 1, self.n):
            raise InputError("best_of is supported only if it equals n")
        try:
            logit_bias = {int(token): bias for token, bias in self.logit_bias.items()}
        except ValueError:
            raise InputError("the keys of logit_bias must be token ids") from None
        options = {
            "max_tokens": max_tokens,
            "min_tokens": self.min_tokens,
            "stop": self.stop,
            "stop_token_ids": self.stop_token_ids,
            "ignore_eos": self.ignore_eos,
            "reuse_prefix": self.seed is None if self.cache_prompt is None else self.cache_prompt,
            "temperature": self.temperature,
            "top_k": self.top_k,
            "top_p": self.top_p,
            "min_p": self.min_p,
            "repeat_penalty": self.repeat_penalty,
            "frequency_penalty": self.frequency_penalty,
            "presence_penalty": self.presence_penalty,
            "penalty_window": self.repeat_last_n,
            "logit_bias": logit_bias,
            "top_logprobs": top_logprobs,
        }
        specified = {name: value for name, value in options.items() if value is not None}
        # The default filters apply only together with the default temperature, as one preset.
        if not specified.keys().isdisjoint(("temperature", *_DISABLED_FILTERS)):
            specified = _DISABLED_FILTERS | specified
        return cast(GenerationOptions, specified | self._build_constraint_options())


class ChatCompletionBody(GenerationBody):
    _UNSUPPORTED_FIELDS = unsupported_fields.CHAT_COMPLETION

    messages: Any
    max_completion_tokens: Any = None
    tools: Any = None
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: int = 0
    reasoning_effort: str | None = None
    chat_template_kwargs: JsonObject = Field(default_factory=dict)
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    def build_request(self) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs requires logprobs to be true")
        variables: JsonObject = {}
        if effort := self.reasoning_effort:
            variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        conversation = Conversation(
            self.messages,
            self.tools,
            self.tool_choice,
            self.parallel_tool_calls,
            variables | self.chat_template_kwargs,
            self._resolve_continuation(),
        )
        limit = self.max_completion_tokens
        options = self._build_options(
            max_tokens=self.max_tokens if limit is None else limit,
            top_logprobs=self.top_logprobs if self.logprobs else None,
        )
        return GenerationRequest(conversation, options, self.n, self.seed, stream=self.stream)

    def _resolve_continuation(self) -> bool | None:
        """Return whether to continue the final message, or None if its role decides."""
        if self.add_generation_prompt is None:
            return self.continue_final_message
        if self.add_generation_prompt == bool(self.continue_final_message):
            raise InputError(
                "exactly one of add_generation_prompt and continue_final_message must be true"
            )
        return not self.add_generation_prompt


class TextCompletionBody(GenerationBody):
    _UNSUPPORTED_FIELDS = unsupported_fields.TEXT_COMPLETION

    prompt: Any
    max_tokens: Any = 16
    logprobs: int | None = None
    echo: bool = False

    def build_request(self) -> GenerationRequest:
        prompts = _parse_prompts(self.prompt, "prompt", MAX_CHOICES // self.n)
        if self.echo and self.logprobs is not None:
            raise InputError("prompt logprobs are not supported; omit echo or logprobs")
        options = self._build_options(max_tokens=self.max_tokens, top_logprobs=self.logprobs)
        return GenerationRequest(prompts, options, self.n, self.seed, self.echo, self.stream)


class EmbeddingBody(RequestBody):
    _UNSUPPORTED_FIELDS = unsupported_fields.EMBEDDING

    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None

    def build_request(self) -> EmbeddingRequest:
        prompts = _parse_prompts(self.input, "input", MAX_EMBEDDING_INPUTS)
        return EmbeddingRequest(prompts, self.dimensions)


def _parse_prompts(value: object, field_name: str, max_count: int) -> list[RawPrompt]:
    if isinstance(value, str) or (isinstance(value, list) and value and type(value[0]) is int):
        return [value]
    if not isinstance(value, list) or not value or not {*map(type, value)} <= {str, list}:
        raise InputError(f"{field_name} must be a string, a list of token ids, or a list of those")
    if len(value) > max_count:
        raise InputError(f"{field_name} has {len(value)} entries, but the maximum is {max_count}")
    return value
