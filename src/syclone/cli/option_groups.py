"""Let a Typer command take a dataclass of options, so that shared options are declared once."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Expose each dataclass parameter of `command` to Typer as one option per field."""
    group_types: dict[str, Any] = {}
    parameters = []
    for name, parameter in inspect.signature(command).parameters.items():
        if is_dataclass(parameter.annotation):
            group_types[name] = parameter.annotation
            parameters += [
                inspect.Parameter(
                    field.name, parameter.KEYWORD_ONLY, default=field.default, annotation=field.type
                )
                for field in fields(parameter.annotation)
            ]
        else:
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))

    @functools.wraps(command)
    def invoke_command(**arguments: Any) -> None:
        groups = {
            name: group_type(**{f.name: arguments.pop(f.name) for f in fields(group_type)})
            for name, group_type in group_types.items()
        }
        command(**arguments, **groups)

    invoke_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    invoke_command.__annotations__ = {p.name: p.annotation for p in parameters}
    return invoke_command
