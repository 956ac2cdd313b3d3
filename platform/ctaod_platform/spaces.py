"""Search spaces as configs write them: lists of values, and ranges."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, MutableMapping, Sequence
from typing import Annotated, Any, Self, get_args

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from ctaod_core.errors import unknown_name
from ctaod_core.settings import Settings
from ctaod_platform.plan import split_settings
from ctaod_platform.specs import OneOrMany, RunSettings

MAX_POINTS = 20_000
Point = dict[str, Any]


class Range(Settings):
    low: float
    high: float
    log: bool = False

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError("a range needs low < high, and low > 0 on a log scale")
        return self


Space = Mapping[str, Sequence[Any] | Range]
# A single value, null included, is a list of one.
Values = Annotated[
    tuple[Any, ...],
    Field(min_length=1),
    OneOrMany,
    BeforeValidator(lambda value: [None] if value is None else value),
]
Grid = dict[str, Values]
Axis = Annotated[
    Annotated[Values, Tag("<values>")] | Annotated[Range, Tag("<range>")],
    Discriminator(lambda axis: "<range>" if isinstance(axis, Mapping | Range) else "<values>"),
]


def grid(space: Space) -> Iterator[Point]:
    """Every combination; of a range, its two ends."""
    axes = [(axis.low, axis.high) if isinstance(axis, Range) else axis for axis in space.values()]
    return (dict(zip(space, values, strict=True)) for values in itertools.product(*axes))


def grid_size(space: Space) -> int:
    return math.prod(2 if isinstance(axis, Range) else len(axis) for axis in space.values())


def check_space(fixed: Collection[str], space: Space, known: Collection[str], section: str) -> None:
    """Its names and its size. `section` is the name of `fixed`."""
    for name in (*fixed, *space):
        if name not in known:
            raise ValueError(
                f"{section if name in fixed else 'search'}: {unknown_name('setting', name, known)}"
            )
        if name in fixed and name in space:
            raise ValueError(
                f"'{name}' is in both `{section}` and `search`; set its values in `search` alone"
            )
    if grid_size(space) > MAX_POINTS:
        raise ValueError(f"search: {grid_size(space):,} combinations are over the limit of {MAX_POINTS:,}")


def check_ranges(space: Space, sampler: str, fields: Mapping[str, Any]) -> None:
    for name in (name for name, axis in space.items() if isinstance(axis, Range)):
        if sampler == "grid":
            raise ValueError(f"search.{name}: a grid needs a list of values; for a range set sampler=tpe")
        if name in fields and not _number_types(fields[name].annotation):
            raise ValueError(f"search.{name}: only numbers have a range, so list the values")


def integer_settings(fields: Mapping[str, Any]) -> set[str]:
    return {name for name, field in fields.items() if int in _number_types(field.annotation)}


def _number_types(annotation: Any) -> set[type]:
    return (
        {annotation} if annotation in (int, float) else set().union(*map(_number_types, get_args(annotation)))
    )


def checked_space(
    method: str,
    run: RunSettings,
    fixed: dict[str, Any],
    space: MutableMapping[str, Any],
    known: Collection[str],
    section: str,
) -> None:
    """Validates every point, and rewrites `fixed` and `space` with the validated values.

    So 4, 4.0 and "4" are one value, and infinity is valid JSON.
    """
    check_space(fixed, space, known, section)
    values: dict[str, dict[Any, None]] = {name: {} for name in space}
    for point in grid(space):
        settings, own_run = split_settings(method, run, fixed | point, f"{section} or search")
        plain = settings.plain() | own_run.plain()
        fixed.update({name: plain[name] for name in fixed})
        for name in point:
            values[name][plain[name]] = None
    space.update({name: tuple(values[name]) for name, axis in space.items() if not isinstance(axis, Range)})
