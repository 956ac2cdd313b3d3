"""The base of all typed settings, and readable messages when they are wrong."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, ValidationError, model_validator

from ctaod_core.errors import InputError, unknown_name

# JSON has no infinity, so a threshold that is switched off is written as the text "inf".
Threshold = Annotated[
    float,
    Field(ge=0, allow_inf_nan=True),
    PlainSerializer(lambda value: "inf" if math.isinf(value) else value, when_used="json"),
]
Seed = Annotated[int, Field(ge=0, lt=2**31)]


class Settings(BaseModel):
    """Immutable, and strict about names: a misspelt setting is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_names(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            for name in values:
                if name not in cls.model_fields:
                    raise unknown_name("setting", str(name), cls.model_fields)
        return values

    @classmethod
    def known(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """The entries of `values` that are settings of this class."""
        return {name: value for name, value in values.items() if name in cls.model_fields}

    def plain(self) -> dict[str, Any]:
        """Every setting, defaults included, as JSON values."""
        return self.model_dump(mode="json")


def parse_settings[SettingsType: Settings](
    kind: type[SettingsType], values: Any, origin: str
) -> SettingsType:
    """Validate `values`. `origin` is the file or option that they came from."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        # Tags in angle brackets name the branch of a union, which is no part of the user's key.
        key = ".".join(str(part) for part in problem["loc"] if not str(part).startswith("<"))
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] != "value_error" and isinstance(problem["input"], str | int | float):
            message += f", not {problem['input']!r}"
        raise InputError(": ".join(part for part in (origin, key, message) if part)) from None
