"""A tiny model that generates the script selected by its last prompt token, and sample tools."""

from itertools import pairwise
from unittest import mock

import gguf
import numpy as np

from support import tiny_models

CONTROL_TOKENS = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{# </think> #}<s>{% if tools %}{{ tools | map(attribute='function.name') | join }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls %}"
    '<tool_call>\n{"name": "{{ call.function.name }}", '
    '"arguments": {{ call.function.arguments | tojson }}}\n</tool_call>{% endfor %}'
    "{% if not loop.last %}<|im_end|>{% endif %}{% endfor %}"
)
"""The prompt ends with the last message, whose final token therefore selects the script."""
SCRIPTS = {
    "!hello": ["Hello", " the", "re, wor", "ld!"],
    "!bytes": [bytes([byte]) for byte in "🦙中文".encode()],
    "!html": ["<img src=x onerror=", '"document.title=1">', "<b>bold</b>"],
    "!think": ["<think>\n", "Let me see.", "\n</think>\n\n", "Four."],
    "!calls": [
        "I will look.",
        "\n<tool_call>",
        '\n{"name": "weather", "arguments": ',
        '{"city": "Pa',
        'ris"}',
        '}\n</tool_call>\n<tool_call>\n{"name": ',
        '"now", "arguments": {}',
        "}\n</tool_call>",
        "\nText after the calls ends them.",
    ],
    "!forever": ["tick ", "tock ", "tick "],
}
WEATHER_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}, "days": {"enum": [1, 2]}},
    "required": ["city"],
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER_SCHEMA}},
    {"type": "function", "function": {"name": "now"}},
]


def create_user_messages(text):
    return [{"role": "user", "content": text}]


def write_scripted_model(path):
    """Write a bigram model: its layers output zero, so each token alone determines the next.

    A script is followed by `<|im_end|>`. If a grammar forces the model off its scripts, it may
    reason indefinitely unless the temperature is 0.
    """
    phrases = [
        p for trigger, script in SCRIPTS.items() for p in (trigger, *script) if isinstance(p, str)
    ]
    pieces = [*CONTROL_TOKENS, *(bytes([byte]) for byte in range(256)), *dict.fromkeys(phrases)]
    pieces += [f"unused{i}" for i in range(301 - len(pieces))]

    def fit_output_weights(tensors):
        for name, (values, _) in tensors.items():
            if "attn_output" in name or "ffn_down" in name:
                values[:] = 0
        tensors["output_norm.weight"][0][:] = 1
        embedding, output = (tensors[f"{n}.weight"][0].view("f4") for n in ("token_embd", "output"))
        embedding /= np.linalg.norm(embedding, axis=1, keepdims=True)
        successors = {}
        for trigger, script in SCRIPTS.items():
            for token, successor in pairwise(map(pieces.index, [trigger, *script, "<|im_end|>"])):
                successors.setdefault(token, successor)
        target_logits = np.zeros((len(successors), len(pieces)))
        target_logits[range(len(successors)), list(successors.values())] = 3
        output += np.linalg.lstsq(embedding[list(successors)], target_logits)[0].T

    def add_vocabulary(writer, _):
        token_types = gguf.TokenType
        writer.add_tokenizer_model("llama")
        writer.add_token_list([p if isinstance(p, str) else f"<0x{p[0]:02X}>" for p in pieces])
        user_defined = [token_types.USER_DEFINED] * (len(pieces) - len(CONTROL_TOKENS) - 256)
        writer.add_token_types(
            [token_types.CONTROL] * len(CONTROL_TOKENS) + [token_types.BYTE] * 256 + user_defined
        )
        writer.add_add_space_prefix(False)
        writer.add_chat_template(TEMPLATE)

    with mock.patch.object(tiny_models, "add_vocabulary", add_vocabulary):
        return tiny_models.write_llama(
            path, edit_tensors=fit_output_weights, metadata={"context_length": 1 << 17}
        )
