"""The tokens of a GGUF file, with their types and special roles."""

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from syclone.errors import ModelError
from syclone.formats.gguf.file import GGUFFile


class TokenType(IntEnum):
    """The values of `tokenizer.ggml.token_type`."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


# Published files often leave these unmarked, so llama.cpp identifies them by their text.
STOP_TOKENS = frozenset({
    "</s>", "<eos>", "<EOT>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<|call|>",
    "<|return|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>", "<|eom_id|>", "<|eot_id|>",
    "<|eot|>", "<|im_end|>", "<｜end▁of▁sentence｜>",
    "<fim_pad>", "<|fim_pad|>", "<reponame>", "<|repo_name|>", "<|file_sep|>",
})  # fmt: skip
_INFILL_TOKENS = frozenset({
    "<fim_prefix>", "<fim_middle>", "<fim_suffix>", "<|fim_prefix|>", "<|fim_middle|>",
    "<|fim_suffix|>", "<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>",
    "▁<PRE>", "▁<MID>", "▁<SUF>",
})  # fmt: skip
_STOP_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}


def is_phi3_name(model_name: str) -> bool:
    """Phi-3's added tokens strip the whitespace that follows them. GGUF has no key for that."""
    return "phi-3" in model_name.lower() or "phi3" in model_name.lower()


class Vocabulary:
    """`tokens` and `types` are indexed by id, and `ids` maps a token's text to its id."""

    def __init__(self, file: GGUFFile) -> None:
        self.file = file
        self.model = file.get_value("tokenizer.ggml.model", str)
        if self.model not in ("llama", "gpt2", "gemma4"):
            raise ModelError(f"{file.path}: the tokenizer {self.model!r} is not supported")
        self.tokens = self.get_strings("tokens")
        self.ids = dict(zip(self.tokens, range(len(self.tokens)), strict=True))
        types = self.get_token_values("token_type", TokenType.NORMAL).copy()

        stop_tokens = self.ids.keys() & STOP_TOKENS
        if "<|tool_response>" in stop_tokens:  # Gemma 4, where this is only an HTML tag
            stop_tokens.discard("</s>")
        for name in stop_tokens | (self.ids.keys() & _INFILL_TOKENS):
            types[self.ids[name]] = TokenType.CONTROL
        self.types: list[int] = types.tolist()
        self._special_ids = np.flatnonzero(types != TokenType.NORMAL).tolist()
        if {"<|return|>", "<|call|>"} <= stop_tokens:  # gpt-oss has several messages per turn
            stop_tokens.discard("<|end|>")
        declared_ids = {id for id in map(self.get_special_id, _STOP_ROLES) if id is not None}
        self.stop_ids = frozenset(declared_ids | {self.ids[name] for name in stop_tokens})

    def get_special_id(self, name: str) -> int | None:
        """Return the id of the special token `name`, such as "bos", if there is one."""
        default = _SENTENCEPIECE_IDS.get(name) if self.model == "llama" else None
        id = self.file.get_value(f"tokenizer.ggml.{name}_token_id", int, default)
        return id if id is not None and 0 <= id < len(self.tokens) else None

    def get_suppressed_ids(self) -> frozenset[int]:
        """Return the tokens that the file forbids the model to generate."""
        return self.get_id_set("tokenizer.ggml.suppress_tokens")

    def get_id_set(self, key: str) -> frozenset[int]:
        """Return the valid token ids in the optional array `key`."""
        ids = self.file.metadata.get(key, np.empty(0, int))
        if not isinstance(ids, np.ndarray) or ids.dtype.kind not in "iu":
            raise ModelError(f"{self.file.path}: the key {key} must hold token ids")
        return frozenset(id for id in ids.tolist() if 0 <= id < len(self.tokens))

    def get_tokens_of_type(self, *types: TokenType) -> dict[str, int]:
        """Map the text of each token of `types` to its id. `NORMAL` is not supported."""
        ids = (id for id in self._special_ids if self.types[id] in types)
        return {self.tokens[id]: id for id in ids if self.tokens[id]}

    def get_strings(self, name: str) -> list[str]:
        """Return the string array under `tokenizer.ggml.<name>`."""
        key = f"tokenizer.ggml.{name}"
        value = self.file.metadata.get(key)
        if not isinstance(value, list) or (value and not isinstance(value[0], str)):
            raise ModelError(f"{self.file.path}: the key {key} is missing or not a string array")
        return value

    def get_token_values(self, name: str, default: float) -> NDArray[np.generic]:
        """Return the per-token array `tokenizer.ggml.<name>`, or `default` for each token."""
        key, count = f"tokenizer.ggml.{name}", len(self.tokens)
        if key not in self.file.metadata:
            return np.full(count, default)
        value = self.file.metadata[key]
        if not isinstance(value, np.ndarray) or len(value) < count:
            raise ModelError(f"{self.file.path}: the key {key} must hold {count:,} numbers")
        return value[:count]
