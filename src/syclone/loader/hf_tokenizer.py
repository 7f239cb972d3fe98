"""Converts a checkpoint's tokenizer and chat templates to GGUF's `tokenizer.*` keys."""

import json
import re
from itertools import takewhile
from pathlib import Path
from typing import Any

import tokenizers

from syclone.errors import ModelError
from syclone.formats.hf.config import HFConfig
from syclone.formats.hf.files import TOOL_TEMPLATE_FILE, read_checkpoint_text
from syclone.tokenizer.normalizer import FORMS_KEY, NORMALIZED_TOKENS_KEY, UNICODE_FORMS
from syclone.tokenizer.pretokenizers import PRE_TOKENIZERS
from syclone.tokenizer.vocabulary import STOP_TOKENS, TokenType

# GGUF names a pre-tokenizer instead of describing it. This text distinguishes the known ones.
_PROBE_TEXT = (
    "It's THEY'RE we'Ll camelCaseHTTPServer  1234567 3.14²½ x86_64 (a+b)=$c?!/\n/ ...\r\n\r\n \n"
    "\t\tcafé e\u0301\u0301a नमस्ते привет 中文テスト한글，。 🦙🦙 \u00a0\u3000 `~^|<> \n\n  end  "
)
_CONTROL_TOKEN_PATTERN = re.compile(r"<\|.+\|>|<｜.+｜>|<(pad|mask|2mass|unused.*)>|\[@BOS@]")
_BYTE_TOKEN_PATTERN = re.compile("<0x[0-9A-F]{2}>")
_SPACE_ESCAPE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_SPACE_PREFIX = {"type": "Prepend", "prepend": "▁"}
# Gemma splits at spaces after its normalizer has replaced all of them.
_NO_OP_SPLIT = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious"}
# Gemma 4's files have these as user-defined tokens, so that decoding keeps them.
_GEMMA4_VISIBLE_TOKENS = frozenset({
    "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>",
    "<tool_response|>", '<|"|>',
})  # fmt: skip


def convert_tokenizer(directory: Path, config: HFConfig, architecture: str) -> dict[str, Any]:
    """Return the keys for the checkpoint in `directory`, padded to the `vocab_size` in `config`."""
    path = directory / "tokenizer.json"
    if not path.exists():
        raise ModelError(
            f"{path}: no such file; saving the tokenizer again with transformers writes one"
        )
    try:
        tokenizer = tokenizers.Tokenizer.from_str(read_checkpoint_text(path))
    except ModelError:
        raise
    except Exception as error:  # the library raises nothing more specific
        raise ModelError(f"{path}: invalid tokenizer: {error}") from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    spec = HFConfig(path, json.loads(tokenizer.to_str()))  # in the library's current schema
    tokenizer_config = HFConfig.from_file(directory / "tokenizer_config.json", optional=True)

    model = spec.get_section("model")
    model.require_values({"type": "BPE", "continuing_subword_prefix": "", "end_of_word_suffix": ""})
    tokens, types = _list_tokens(spec, tokenizer_config, config.get_size("vocab_size"))
    merges = [" ".join(pair) for pair in model.get_value("merges", list)]
    if model.get_flag("byte_fallback"):
        keys = _get_sentencepiece_keys(spec, tokenizer_config, tokens)
    else:
        keys = {"model": "gpt2", "pre": _identify_pre_tokenizer(spec, tokenizer), "merges": merges}
    if architecture == "gemma4" and keys.get("add_space_prefix") is False:
        del keys["pre"]
        keys |= {"model": "gemma4", "merges": merges}
        types = [
            TokenType.USER_DEFINED if token in _GEMMA4_VISIBLE_TOKENS else token_type
            for token, token_type in zip(tokens, types, strict=True)
        ]
    keys |= {"tokens": tokens, "token_type": [int(token_type) for token_type in types]}
    keys |= _get_special_token_keys(directory, config, tokenizer_config, tokens)
    keys |= _get_bos_eos_flags(tokenizer, tokenizer_config, keys)
    keys["add_bos_token"] |= keys["model"] == "gemma4"
    templates = _read_chat_templates(tokenizer_config)
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return keys | _get_normalizer_keys(spec, types) | templates


def _get_normalizer_keys(spec: HFConfig, types: list[TokenType]) -> dict[str, Any]:
    forms, _ = _split_normalizers(spec)
    if not forms:
        return {}
    ids = [
        entry["id"]
        for entry in spec.get_value("added_tokens", list)
        if entry["normalized"]
        and entry["id"] < len(types)
        and types[entry["id"]] == TokenType.USER_DEFINED
    ]
    return {FORMS_KEY: " ".join(forms), NORMALIZED_TOKENS_KEY: ids}


def _split_normalizers(spec: HFConfig) -> tuple[list[str], list[dict[str, Any]]]:
    """Return the Unicode normalization forms that are applied first, and the remaining steps."""
    steps = _list_steps(spec, "normalizer", "normalizers")
    forms = list(takewhile(UNICODE_FORMS.__contains__, (step["type"] for step in steps)))
    return forms, steps[len(forms) :]


def _list_tokens(
    spec: HFConfig, tokenizer_config: HFConfig, vocab_size: int
) -> tuple[list[str], list[TokenType]]:
    model = spec.get_section("model")
    tokens = [f"[PAD{id}]" for id in range(vocab_size)]
    types = [TokenType.UNUSED] * vocab_size
    has_byte_fallback = model.get_flag("byte_fallback")
    for token, id in model.get_value("vocab", dict).items():
        if id >= vocab_size:
            raise ModelError(f"{spec.path}: the token id {id} is not below vocab_size={vocab_size}")
        is_byte = has_byte_fallback and _BYTE_TOKEN_PATTERN.fullmatch(token)
        tokens[id], types[id] = token, TokenType.BYTE if is_byte else TokenType.NORMAL

    decoder = tokenizer_config.get_section("added_tokens_decoder")
    added = {int(id): decoder.get_section(id) for id in decoder.values if id.isdecimal()}
    added |= {
        entry["id"]: HFConfig(spec.path, entry) for entry in spec.get_value("added_tokens", list)
    }
    for id, entry in added.items():
        if id >= vocab_size:  # such as a padding token that was added for training
            continue
        token = entry.get_value("content", str)
        if has_byte_fallback and token == model.values.get("unk_token"):
            tokens[id], types[id] = token, TokenType.UNKNOWN
        elif entry.get_value("special", bool, False) or _CONTROL_TOKEN_PATTERN.fullmatch(token):
            tokens[id], types[id] = token, TokenType.CONTROL
        else:  # matched in the text before its spaces are escaped
            tokens[id] = token.replace("▁", " ") if has_byte_fallback else token
            types[id] = TokenType.USER_DEFINED
    return tokens, types


def _identify_pre_tokenizer(spec: HFConfig, tokenizer: tokenizers.Tokenizer) -> str:
    _, normalizers = _split_normalizers(spec)
    if normalizers:
        raise spec.make_error("normalizer")
    ignore_merges = spec.get_section("model").get_value("ignore_merges", bool, False)
    words = tokenizer.pre_tokenizer.pre_tokenize_str(_PROBE_TEXT) if tokenizer.pre_tokenizer else []
    for name, candidate in PRE_TOKENIZERS.items():
        expected = candidate.build_pre_tokenizer().pre_tokenize_str(_PROBE_TEXT)
        # gpt-oss sets `ignore_merges`, but its published GGUF files rely on the merges alone.
        is_compatible = candidate.ignore_merges == ignore_merges or name == "gpt-4o"
        if is_compatible and [word for word, _ in expected] == [word for word, _ in words]:
            return name
    raise spec.make_error("pre_tokenizer")


def _get_sentencepiece_keys(
    spec: HFConfig, tokenizer_config: HFConfig, tokens: list[str]
) -> dict[str, Any]:
    _, normalizers = _split_normalizers(spec)
    if any(step not in (_SPACE_ESCAPE, _SPACE_PREFIX) for step in normalizers):
        raise spec.make_error("normalizer")
    adds_space_prefix = _SPACE_PREFIX in normalizers
    for step in _list_steps(spec, "pre_tokenizer", "pretokenizers"):
        if step == _NO_OP_SPLIT | {"invert": False} and _SPACE_ESCAPE in normalizers:
            continue
        if step["type"] != "Metaspace" or step["replacement"] != "▁" or step["split"]:
            raise spec.make_error("pre_tokenizer")
        adds_space_prefix |= step["prepend_scheme"] != "never"
    # A token's score is minus the rank of the first merge that produces it.
    merges = spec.get_section("model").get_value("merges", list)
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    return {
        "model": "llama",
        "pre": "default",
        "scores": [-float(ranks.get(token, len(merges))) for token in tokens],
        "add_space_prefix": tokenizer_config.get_value("add_prefix_space", bool, adds_space_prefix),
    }


def _list_steps(spec: HFConfig, key: str, sequence_key: str) -> list[dict[str, Any]]:
    component = spec.get_value(key, dict, {})
    steps: list[dict[str, Any]] = component.get(sequence_key, [component] if component else [])
    return steps


def _get_special_token_keys(
    directory: Path, config: HFConfig, tokenizer_config: HFConfig, tokens: list[str]
) -> dict[str, Any]:
    def get_ids(source: HFConfig, key: str) -> list[int]:
        value = source.values.get(key)
        values = value if isinstance(value, list) else [value]
        return [id for id in values if type(id) is int and 0 <= id < len(tokens)]

    token_map = HFConfig.from_file(directory / "special_tokens_map.json", optional=True)
    names = token_map.values | tokenizer_config.values
    keys: dict[str, Any] = {}
    for role, hf_role in {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}.items():
        name = names.get(f"{hf_role}_token")
        name = name.get("content") if isinstance(name, dict) else name
        ids = [tokens.index(name)] if name in tokens else get_ids(config, f"{hf_role}_token_id")
        if ids:
            keys[f"{role}_token_id"] = ids[0]

    generation_config = HFConfig.from_file(directory / "generation_config.json", optional=True)
    eos_ids = {*get_ids(config, "eos_token_id"), *get_ids(generation_config, "eos_token_id")}
    if suppressed := get_ids(generation_config, "suppress_tokens"):
        keys["suppress_tokens"] = suppressed
    extra_ids = sorted(
        id for id in eos_ids - {keys.get("eos_token_id")} if tokens[id] not in STOP_TOKENS
    )
    if len(extra_ids) > 2:
        raise ModelError(f"{directory}: eos_token_id lists more tokens than GGUF can store")
    return keys | dict(zip(("eot_token_id", "eom_token_id"), extra_ids, strict=False))


def _get_bos_eos_flags(
    tokenizer: tokenizers.Tokenizer, tokenizer_config: HFConfig, keys: dict[str, Any]
) -> dict[str, bool]:
    """Return whether encoding adds BOS and EOS."""
    is_special = tokenizer.encode("a").special_tokens_mask or [0]
    return {
        f"add_{role}_token": f"{role}_token_id" in keys
        and tokenizer_config.get_value(f"add_{role}_token", bool, bool(is_special[index]))
        for role, index in (("bos", 0), ("eos", -1))
    }


def _read_chat_templates(tokenizer_config: HFConfig) -> dict[str, str]:
    directory = tokenizer_config.path.parent
    if not tokenizer_config.values.get("chat_template"):
        tokenizer_config = HFConfig.from_file(directory / "chat_template.json", optional=True)
    value = tokenizer_config.values.get("chat_template")
    if isinstance(value, list) and all(isinstance(entry, dict) for entry in value):
        entries = [HFConfig(tokenizer_config.path, entry) for entry in value]
        templates = {
            entry.get_value("name", str): entry.get_value("template", str) for entry in entries
        }
    else:
        templates = {"default": tokenizer_config.get_value("chat_template", str, "")}
    for name, file in {"default": "chat_template.jinja", "tool_use": TOOL_TEMPLATE_FILE}.items():
        if (directory / file).exists():
            templates[name] = read_checkpoint_text(directory / file)
    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    return {key: templates[name] for name, key in keys.items() if templates.get(name)}
