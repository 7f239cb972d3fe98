"""A byte-level vocabulary with every family's delimiters, and checks of grammars against it."""

import gguf
import numpy as np

from syclone import Tokenizer
from syclone.chat.output_parser import OutputFormat
from syclone.chat.processor import ChatProcessor
from syclone.chat.template import ChatTemplate
from syclone.formats.gguf.file import GGUFFile
from syclone.structured_output.grammar import GrammarMatcher, build_grammar_spec

GEMMA_QUOTE = '<|"|>'
_DELIMITERS = [
    *("<tool_call>", "</tool_call>", "<think>", "</think>", "<|python_tag|>", "[TOOL_CALLS]"),
    *("[ARGS]", "<|tool_call>", "<tool_call|>", GEMMA_QUOTE, "<|channel>", "<channel|>"),
    *("<|channel|>", "<|message|>", "<|constrain|>", "<|start|>", "<|end|>", "<|call|>"),
    *("<|return|>", "[THINK]", "[/THINK]"),
]
_CONTROL_TOKENS = ["<unk>", "<s>", "</s>", *_DELIMITERS]
_CLOSING_TOKENS = ["\n</parameter>", '",', '"}', "</function>"]
FIRST_BYTE_ID = len(_CONTROL_TOKENS)


def create_processor(
    path, signature="", body="{{ tools | tojson }}{{ messages | tojson }}"
) -> ChatProcessor:
    """Write a vocabulary to `path`. Its template is `body`, with `signature` in a comment."""
    token_types = dict.fromkeys(_CONTROL_TOKENS, gguf.TokenType.CONTROL)
    token_types |= {f"<0x{byte:02X}>": gguf.TokenType.BYTE for byte in range(256)}
    token_types |= dict.fromkeys(_CLOSING_TOKENS, gguf.TokenType.USER_DEFINED)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(token_types))
    writer.add_token_types(list(token_types.values()))
    writer.add_add_space_prefix(False)
    writer.add_chat_template(f"{{# {signature} #}}{body}")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    file = GGUFFile(path)
    tokenizer = Tokenizer(file)
    return ChatProcessor(ChatTemplate(file, tokenizer), tokenizer, len(tokenizer))


def build_content_format(json_schema=None, grammar=None) -> OutputFormat:
    return OutputFormat(content=build_grammar_spec(json_schema, grammar))


def create_matcher(processor: ChatProcessor, output_format: OutputFormat) -> GrammarMatcher:
    return processor.grammar_compiler.create_matcher(output_format.build_grammar())


def get_allowed_ids(matcher: GrammarMatcher):
    return np.flatnonzero(np.unpackbits(matcher.compute_mask().view(np.uint8), bitorder="little"))


def is_accepted(processor: ChatProcessor, output_format: OutputFormat, text):
    """Whether the grammar accepts `text` and then EOS. Only delimiters are multi-byte tokens."""
    matcher, tokenizer = create_matcher(processor, output_format), processor.tokenizer
    other_controls = set(tokenizer.control_tokens.values()) - processor.delimiter_ids
    for id in tokenizer.encode(text.replace(" ", "\0"), False, parse_special=True):
        piece = tokenizer.get_piece(id, id in other_controls).replace(b"\0", b" ")
        for token in (
            [id] if id in processor.delimiter_ids else [FIRST_BYTE_ID + byte for byte in piece]
        ):
            if token not in get_allowed_ids(matcher):
                return False
            matcher.accept_token(token)
    return tokenizer.eos_id in get_allowed_ids(matcher)
