"""Small templates that render tool calls in each family's syntax, and a driver for the parser."""

from support.grammar_checks import GEMMA_QUOTE, create_processor
from support.scripted_model import create_user_messages

from syclone.chat.output_parser import OutputFormat
from syclone.chat.processor import ChatProcessor

_JSON = "{{ f.arguments | tojson }}"
_NAMED_JSON = '{"name": "{{ f.name }}", "arguments": ' + _JSON
_EACH_ARGUMENT = "{% for key, value in f.arguments.items() %}"
_GEMMA_MACRO = (
    "{% macro write(v) %}{% if v is string %}QUOTE{{ v }}QUOTE{% elif v is mapping %}{{ '{' }}"
    "{% for key, item in v.items() %}{{ ',' if not loop.first }}{{ key }}:{{ write(item) }}"
    "{% endfor %}}{% elif v is sequence %}[{% for item in v %}{{ ',' if not loop.first }}"
    "{{ write(item) }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
).replace("QUOTE", GEMMA_QUOTE)

# The text before all calls, one call, the separator, and the text after all calls.
_CALL_SYNTAXES = {
    "hermes": ("{# </think> #}", f"<tool_call>\n{_NAMED_JSON}}}\n</tool_call>", "\n", ""),
    "xml": (
        "{# </think> #}",
        "<tool_call>\n<function={{ f.name }}>\n" + _EACH_ARGUMENT + "<parameter={{ key }}>\n"
        "{{ value | tojson if value is iterable and value is not string else value }}\n"
        "</parameter>\n{% endfor %}</function>\n</tool_call>",
        "\n",
        "",
    ),
    "cdata": (
        "",
        '<function name="{{ f.name }}">' + _EACH_ARGUMENT + '<param name="{{ key }}">'
        "{{ '<![CDATA[' + value + ']]>' if value is string and '<' in value else value }}"
        "</param>{% endfor %}</function>",
        "\n",
        "",
    ),
    "llama": (
        "{{ raise_exception('one call only') if m.tool_calls | length > 1 }}",
        _NAMED_JSON.replace('"arguments"', '"parameters"') + "}",
        "",
        "",
    ),
    "mistral-list": ("[TOOL_CALLS][", _NAMED_JSON + ', "id": "{{ call.id }}"}', ", ", "]"),
    "mistral": ("{# [THINK] #}", "[TOOL_CALLS]{{ f.name }}[ARGS]" + _JSON, "", ""),
    "mistral-id": ("", "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ call.id }}[ARGS]" + _JSON, "", ""),
    "gemma4": (
        "{# <channel|> #}" + _GEMMA_MACRO,
        "<|tool_call>call:{{ f.name }}{{ write(f.arguments) }}<tool_call|>",
        "",
        "",
    ),
    "harmony": (
        "",
        " to=functions.{{ f.name }}<|channel|>commentary json<|message|>" + _JSON,
        "",
        "",
    ),
    "fenced": (
        "<calls>",
        "<call>function<sep>{{ f.name }}\n```json\n" + _JSON + "\n```</call>",
        "\n",
        "</calls>",
    ),
}
TEMPLATE_NAMES = list(_CALL_SYNTAXES)


def build_calls_source(name: str) -> str:
    """Return the Jinja source that renders the tool calls of the message `m`."""
    prefix, call, separator, suffix = _CALL_SYNTAXES[name]
    return (
        prefix + "{% for call in m.tool_calls %}{% set f = call.function %}"
        f"{{{{ {separator!r} if not loop.first }}}}{call}{{% endfor %}}{suffix}"
    )


def create_family_processor(directory, name: str, lists_tools: bool = True) -> ChatProcessor:
    """The template for the name `generic` renders no calls."""
    calls = "" if name == "generic" else build_calls_source(name)
    body = "{{ tools | tojson }}" * lists_tools + (
        "{% for m in messages %}{{ m.role }} {{ m.tool_call_id }}: {{ m.content }}"
        f"{{% if m.tool_calls %}}{calls}{{% endif %}}</s>{{% endfor %}}"
    )
    return create_processor(directory / f"{name}.gguf", body=body)


def build_format(processor: ChatProcessor, *arguments, **options) -> OutputFormat:
    return processor.build_prompt(create_user_messages("?"), *arguments, **options).output_format


def parse_completion(output_format: OutputFormat, text, chunk_size=1):
    """Return the content, the reasoning, and `[name, arguments]` of each call."""
    parser, content, reasoning, calls = output_format.create_parser(), "", "", []
    chunks = [text[i : i + chunk_size] for i in range(0, len(text), chunk_size)]
    for chunk, is_last in [*((chunk, False) for chunk in chunks), ("", True)]:
        had_pending_output = parser.has_pending_output
        content_delta, reasoning_delta, call_deltas = delta = parser.feed_text(chunk, is_last)
        assert had_pending_output or not is_last or not any(delta)
        content, reasoning = content + content_delta, reasoning + reasoning_delta
        for call in call_deltas:
            calls += [[call.name, ""]] * bool(call.id)
            calls[call.index][1] += call.arguments
    return content, reasoning, calls
