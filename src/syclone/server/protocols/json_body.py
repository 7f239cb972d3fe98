"""JSON request and response bodies."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

from fastapi import Request, Response
from pydantic import BaseModel, ConfigDict, ValidationError

from syclone.errors import InputError
from syclone.server.errors import APIError

MAX_BODY_BYTES = 8 << 20

type JsonObject = dict[str, Any]


class UnsupportedField(NamedTuple):
    """A field that is rejected, because ignoring it would change the result."""

    neutral_values: tuple[object, ...] = (False, "", [], {})
    """The values, besides null, that have no effect and are accepted. False also matches 0."""
    hint: str = ""


def reject_unsupported_fields(
    fields: JsonObject, unsupported: Mapping[str, UnsupportedField], prefix: str = ""
) -> None:
    """Raise a 400 error for the first of `unsupported` that is in effect in `fields`.

    `prefix` is the path of `fields` in the body.
    """
    for name, (neutral_values, hint) in unsupported.items():
        if fields.get(name) is not None and fields[name] not in neutral_values:
            message = f"{prefix}{name} is not supported{hint and '; '}{hint}"
            raise APIError(400, message, "unsupported", prefix + name)


class RequestBody(BaseModel):
    """Unknown fields are ignored, and null selects a field's default."""

    model_config = ConfigDict(strict=True)
    _UNSUPPORTED_FIELDS: ClassVar[Mapping[str, UnsupportedField]] = {}

    @classmethod
    async def parse_request(cls, request: Request) -> Self:
        fields = await _read_json_object(request)
        reject_unsupported_fields(fields, cls._UNSUPPORTED_FIELDS)
        try:
            return cls.model_validate(cls._normalize_fields(fields))
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            field = str(first["loc"][0]) if first["loc"] else None
            raise APIError(400, f"{field or 'the body'}: {first['msg']}", param=field) from None

    @classmethod
    def _normalize_fields(cls, fields: JsonObject) -> JsonObject:
        """Drop nulls, and convert integral floats: some languages serialize 100 as 100.0."""
        return {
            name: int(value) if isinstance(value, float) and value.is_integer() else value
            for name, value in fields.items()
            if value is not None
        }


async def _read_json_object(request: Request) -> JsonObject:
    size_error = APIError(413, f"the body exceeds {MAX_BODY_BYTES:,} bytes", "body_too_large")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise size_error
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > MAX_BODY_BYTES:
            raise size_error
    try:
        value = json.loads(data)
    except RecursionError:
        raise InputError("the body is nested too deeply") from None
    except UnicodeDecodeError:
        raise InputError("the body is not JSON: it must be encoded as UTF-8") from None
    except ValueError as error:
        raise InputError(f"the body is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise InputError("the body must be a JSON object")
    return value


def create_json_response(value: object) -> Response:
    return Response(json.dumps(value), media_type="application/json")
