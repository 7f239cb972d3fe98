"""Protocol-neutral requests to a `ModelWorker`. They are picklable, so Ray can forward them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypedDict

from syclone.chat.prefix_template import RolePrefixes

type RawPrompt = str | list[int]
"""Text or token ids, to which no chat template is applied."""


@dataclass(frozen=True)
class Conversation:
    """The arguments of `ChatProcessor.build_prompt`, which validates them."""

    messages: Any
    tools: Any = None
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    continue_final_message: bool | None = None


class GenerationOptions(TypedDict, total=False):
    """Keyword arguments of `Model.generate`, which validates them and supplies the defaults."""

    max_tokens: int
    min_tokens: int
    stop: str | list[str]
    stop_token_ids: list[int]
    ignore_eos: bool
    json_schema: Mapping[str, Any]
    grammar: str | None
    regex: str
    reuse_prefix: bool
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repeat_penalty: float
    frequency_penalty: float
    presence_penalty: float
    penalty_window: int
    logit_bias: Mapping[int, float]
    top_logprobs: int
    """If present, even as 0, the events include what is needed to report logprobs."""


@dataclass(frozen=True)
class GenerationRequest:
    """Requests `choices_per_prompt` completions of a conversation, or of each raw prompt."""

    input: Conversation | list[RawPrompt]
    options: GenerationOptions
    choices_per_prompt: int = 1
    seed: int | None = None
    """Choice `i` of each prompt uses `seed + i`."""
    echo: bool = False
    """Whether the events include the text of each raw prompt."""
    stream: bool = False

    @property
    def sequence_count(self) -> int:
        prompt_count = 1 if isinstance(self.input, Conversation) else len(self.input)
        return prompt_count * self.choices_per_prompt

    @property
    def include_logprobs(self) -> bool:
        return "top_logprobs" in self.options


@dataclass(frozen=True)
class EmbeddingRequest:
    prompts: list[RawPrompt]
    dimensions: int | None = None
    """The vector length that the client expects, if it specified one."""
    stream: ClassVar[bool] = False

    @property
    def sequence_count(self) -> int:
        return len(self.prompts)


type InferenceRequest = GenerationRequest | EmbeddingRequest


@dataclass(frozen=True)
class LoadRequest:
    """Requests loading a local GGUF file."""

    model_path: str
    load_options: dict[str, int]
    """Keyword arguments of `syclone.load` that override those of the server."""
    grammar_path: str | None = None
    """A GBNF file that applies to each chat request without its own grammar or schema."""
    role_prefixes: RolePrefixes | None = None
    """Replaces the model's chat template."""
