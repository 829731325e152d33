"""Builds a `Spec` from plain values, and rewords pydantic's errors for the user."""

from collections.abc import Mapping
from copy import deepcopy
from difflib import get_close_matches
from functools import cache
from textwrap import shorten
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from hpcbench.errors import InputError, SettingError, suggest
from hpcbench.spec import Spec, locate
from hpcbench.spec.values import AXES

M = TypeVar("M", bound=BaseModel)

_MOST_ERRORS = 8


def validate(values: dict[str, Any], places: Mapping[str, str]) -> Spec:
    """The spec that `values` describe, or an error with a line for each problem."""
    spec = validated(Spec, values, places)
    spec._places = places
    return spec


def validated(model: type[M], values: dict[str, Any], places: Mapping[str, str]) -> M:
    """Like `validate`, for any model made of sections."""
    try:
        return model.model_validate(_without_nulls(values, model))
    except ValidationError as error:
        problems = [_explain(model, details) for details in error.errors()[: 4 * _MOST_ERRORS]]
        first_per_key = {problem.key: problem for problem in reversed(problems)}
        lines = [locate(places, problem) for problem in reversed(first_per_key.values())]
        raise InputError("\n".join(lines[:_MOST_ERRORS])) from None
    except SettingError as error:
        raise InputError(locate(places, error)) from None


def changed(spec: Spec, changes: Mapping[str, Any], places: Mapping[str, str]) -> Spec:
    """A copy of `spec` with some dotted keys changed. `places` says where they were written."""
    if "slurm.site" in changes:
        error = SettingError("slurm.site", "cannot change here; set the keys that differ")
        raise InputError(locate(places, error))
    # What was not set is left out, so that it stays unset, and a change can imply a value for it,
    # as a config implies random weights.
    values = spec.model_dump(mode="json", exclude_unset=True)
    for key, value in changes.items():
        assign(values, key, value)
    return validate(values, {**spec._places, **places})


def assign(values: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key in nested mappings. None takes the key back to its default."""
    axes = next((prefix for prefix in AXES if key.startswith(prefix)), "")
    *sections, last = key.split(".", axes.count(".") or -1)
    for section in sections:
        if section == "data" and isinstance(values.get(section), str):
            values[section] = {"source": values[section]}
        if not isinstance(values.get(section), dict):
            values[section] = {}
        values = values[section]
    values[last] = deepcopy(value)


def _without_nulls(values: dict[str, Any], model: type[BaseModel] | None) -> dict[str, Any]:
    """Drop nulls, which mean the default. Those in a model config or of unknown keys stay."""
    known = _sections(model) if model else dict.fromkeys(values)
    return {
        key: _without_nulls(value, known[key])
        if isinstance(value, dict) and key in known and key != "config"
        else value
        for key, value in values.items()
        if value is not None or key not in known
    }


@cache
def _sections(model: type[BaseModel]) -> dict[str, type[BaseModel] | None]:
    """Each key of a section, with the section that it holds, if any."""
    keys: dict[str, type[BaseModel] | None] = {}
    for name, field in model.model_fields.items():
        kinds = (field.annotation, *get_args(field.annotation))
        inner = (kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel))
        keys[field.alias or name] = next(inner, None)
    return keys


def _all_keys(model: type[BaseModel], prefix: str = "") -> list[str]:
    keys = []
    for name, inner in _sections(model).items():
        keys += [prefix + name, *(_all_keys(inner, f"{prefix}{name}.") if inner else ())]
    return keys


def _explain(model: type[BaseModel], details: ErrorDetails) -> SettingError:
    known = _all_keys(model)
    path = [str(part) for part in details["loc"]]
    if details["type"] == "extra_forbidden":
        return SettingError(".".join(path), f"unknown key; {_nearest_key(path, known)}")
    while ".".join(path) not in known and len(path) > 1:
        path.pop()  # list positions and the names of a union's branches
    return SettingError(".".join(path), _reason(details))


def _nearest_key(path: list[str], known: list[str]) -> str:
    *section, name = path
    siblings = [key.split(".")[-1] for key in known if key.split(".")[:-1] == section]
    elsewhere = [key for key in known if f".{key}".endswith(f".{name}")]
    if elsewhere and not get_close_matches(name, siblings, cutoff=0.85):
        *home, last = min(elsewhere, key=len).split(".")
        return f"{last} belongs {'under ' + '.'.join(home) if home else 'at the top level'}"
    return suggest(name, siblings)


def _reason(details: ErrorDetails) -> str:
    given, kind = details["input"], details["type"]
    names: dict[type, str] = {dict: "a mapping", list: "a list"}
    shown = names.get(type(given)) or repr(given)[:60]
    if kind == "value_error":
        return shorten(str(details["ctx"]["error"]), 300)
    if kind == "missing":
        return "is required"
    if kind == "literal_error":
        choices = details["ctx"]["expected"].replace("'", "")
        return f"{shown} is not a choice; use {choices}"
    if kind in ("model_type", "dict_type"):
        return f"takes `key: value` lines, not {shown}"
    if kind in ("float_parsing", "float_type"):
        return f"takes a number such as 0.5 or 5e-5, not {shown}"
    if kind in ("bool_parsing", "bool_type"):
        return f"takes true or false, not {shown}"
    if kind == "string_type":
        return f"takes text, not {shown}; put quotes around a value with brackets or `: ` in it"
    if kind == "int_type":
        return f"takes one whole number, not {shown}"
    if kind == "time_delta_type":
        return f"takes one duration, such as 30m, not {shown}"
    if kind == "string_too_short":
        return "is empty; give a value, or leave the key out"
    return f"{details['msg'].replace('Input should', 'should')}, not {shown}"
