"""The request fields that constrain the content, in the notations of OpenAI, llama.cpp and vLLM."""

import json
import re
from typing import Any

from pydantic import Field

from syclone.errors import InputError
from syclone.server.protocols.json_body import JsonObject, RequestBody, reject_unsupported_fields
from syclone.server.protocols.openai import unsupported_fields

_REGEX_METACHARACTER = re.compile(r"[\\.+*?()|\[\]{}^$]")


class StructuredOutputFields(RequestBody):
    """At most one constraint may be given. The engine validates the fields typed `Any`."""

    response_format: JsonObject = Field(default={"type": "text"})
    json_schema: Any = None
    grammar: Any = None
    guided_json: Any = None
    guided_choice: Any = None
    guided_regex: Any = None
    guided_grammar: Any = None
    structured_outputs: JsonObject = Field(default_factory=dict)

    def _build_constraint_options(self) -> JsonObject:
        """Return the `json_schema`, `grammar` or `regex` argument of `Model.generate`, if any."""
        members = self.structured_outputs
        reject_unsupported_fields(
            members, unsupported_fields.STRUCTURED_OUTPUTS, "structured_outputs."
        )
        constraints = [
            ("response_format", "json", self._get_response_schema()),
            ("json_schema", "json", self.json_schema),
            ("grammar", "grammar", None if self.grammar == "" else self.grammar),
        ]
        if members.get("json_object"):
            constraints.append(("structured_outputs.json_object", "json", {"type": "object"}))
        for kind in ("json", "choice", "regex", "grammar"):
            constraints.append((f"guided_{kind}", kind, getattr(self, f"guided_{kind}")))
            constraints.append((f"structured_outputs.{kind}", kind, members.get(kind)))
        specified = [(name, kind, value) for name, kind, value in constraints if value is not None]
        if len(specified) > 1:
            raise InputError(f"give {specified[0][0]} or {specified[1][0]}, not both")
        if members and not specified:
            raise InputError(
                "structured_outputs must have one of json, json_object, choice, regex and grammar"
            )
        return _convert_constraint(*specified[0]) if specified else {}

    def _get_response_schema(self) -> Any:
        match self.response_format:
            case {"type": "text"}:
                return None
            case {"type": "json_object"} as format:
                return {"type": "object"} if format.get("schema") is None else format["schema"]
            case {"type": "json_schema", "json_schema": {"schema": schema}} if schema is not None:
                return schema
            case {"type": "json_schema", "schema": schema} if schema is not None:
                return schema
        raise InputError(
            "response_format must have the type 'text' or 'json_object', "
            "or 'json_schema' with a schema under json_schema.schema"
        )


def _convert_constraint(field_name: str, kind: str, value: Any) -> JsonObject:
    if kind == "json":
        return {"json_schema": _parse_schema(field_name, value)}
    if kind != "choice":
        return {kind: value}
    if not isinstance(value, list) or {*map(type, value)} != {str}:
        raise InputError(f"{field_name} must be a non-empty list of strings")
    return {"regex": f"({'|'.join(_REGEX_METACHARACTER.sub(r'\\\g<0>', text) for text in value)})"}


def _parse_schema(field_name: str, value: object) -> object:
    """As in vLLM, a schema may be given as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        schema = json.loads(value)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{field_name} is not valid JSON: {error}") from None
    if schema is None:
        raise InputError(f"{field_name} must be a JSON schema, not null")
    return schema
