"""Validated access to a checkpoint's JSON files."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from syclone.errors import ModelError
from syclone.formats.hf.files import read_checkpoint_text


@dataclass(frozen=True)
class HFConfig:
    """A JSON object whose errors name the file at `path`. A null value counts as missing."""

    path: Path
    values: dict[str, Any]

    @classmethod
    def from_file(cls, path: Path, optional: bool = False) -> Self:
        """Parse the file at `path`. With `optional`, a missing file gives an empty object."""
        if optional and not path.exists():
            return cls(path, {})
        try:
            values = json.loads(read_checkpoint_text(path))
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{path}: invalid JSON: {error}") from error
        if not isinstance(values, dict):
            raise ModelError(f"{path}: expected a JSON object")
        return cls(path, values)

    def get_value[T](self, key: str, value_type: type[T], default: T | None = None) -> T:
        """Return a `value_type`, required unless `default` is given. An int is a valid float."""
        value: Any = default if self.values.get(key) is None else self.values[key]
        if value is None:
            raise ModelError(f"{self.path}: {key} is missing")
        if value_type is float and type(value) is int:
            value = float(value)
        if not isinstance(value, value_type) or (value_type is int and isinstance(value, bool)):
            raise self.make_error(key)
        return value

    def has_key(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get_flag(self, key: str) -> bool:
        """Return a boolean that defaults to False."""
        return self.get_value(key, bool, False)

    def get_size(self, key: str, default: int | None = None) -> int:
        """Return a positive integer that fits in int32."""
        value = self.get_value(key, int, default)
        if not 0 < value < 1 << 31:
            raise self.make_error(key)
        return value

    def get_size_or_zero(self, key: str) -> int:
        """Return a size, or 0 if `key` is missing or 0, which disables its feature."""
        return self.get_size(key) if self.values.get(key) else 0

    def get_positive_float(self, key: str, default: float | None = None) -> float:
        """Return a positive float within the range of fp32."""
        value = self.get_value(key, float, default)
        if not 0 < value < 1e38:
            raise self.make_error(key)
        return value

    def get_positive_floats(self, key: str, count: int) -> list[float]:
        """Return a list of exactly `count` positive floats."""
        values = self.get_value(key, list)
        if len(values) != count:
            raise self.make_error(key)
        return [HFConfig(self.path, {key: value}).get_positive_float(key) for value in values]

    def get_section(self, key: str) -> "HFConfig":
        """Return a nested object, which is empty if `key` is missing."""
        return HFConfig(self.path, self.get_value(key, dict, {}))

    def apply_defaults(self, defaults: dict[str, Any]) -> "HFConfig":
        """Return a copy in which `defaults` supplies the keys that this object omits."""
        return HFConfig(self.path, defaults | self.values)

    def require_values(self, expected: dict[str, object]) -> None:
        """Reject any key of `expected` that is present with a different value."""
        for key, value in expected.items():
            if self.values.get(key) not in (None, value):
                raise self.make_error(key)

    def make_error(self, key: str) -> ModelError:
        """Return the error that reports the value of `key` as unsupported."""
        value = json.dumps(self.values.get(key), ensure_ascii=False)[:200]
        return ModelError(f"{self.path}: {key} = {value} is not supported")
