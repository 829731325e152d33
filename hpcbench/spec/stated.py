"""Which keys of a spec were set. `per_device: 8` says something that the default of 8 does not.

pydantic keeps this as each section's `model_fields_set`, and here it is read and put back. A key
that is not set always has its default value.
"""

from collections.abc import Collection
from typing import TypeVar

from pydantic import BaseModel

from hpcbench.nested import flatten
from hpcbench.spec.values import Section

M = TypeVar("M", bound=BaseModel)


def stated_keys(model: BaseModel) -> set[str]:
    """The dotted keys that are set in a section, or in the sections that a record holds."""
    keys: set[str] = set()
    for name, field in type(model).model_fields.items():
        key, value = field.alias or name, getattr(model, name)
        if isinstance(value, Section):
            keys.update(f"{key}.{inner}" for inner in stated_keys(value))
            if field.default is None:  # such as `lora: {}`, which says something by being there
                keys.add(key)
        elif isinstance(model, Section) and name in model.model_fields_set and value is not None:
            keys.update(flatten({key: value}))
    return keys


def is_among(key: str, stated: Collection[str]) -> bool:
    """Whether the key is one of `stated`, or is a section that holds one."""
    return any(each == key or each.startswith(f"{key}.") for each in stated)


def with_stated(model: M, stated: Collection[str]) -> M:
    """A copy in which the keys that count as set are `stated`, and any not at their default."""
    values, names_set = {}, set()
    for name, field in type(model).model_fields.items():
        key, value = field.alias or name, getattr(model, name)
        if isinstance(value, Section):
            inner = [each.removeprefix(f"{key}.") for each in stated if each.startswith(f"{key}.")]
            value = with_stated(value, inner)
        if is_among(key, stated) or value != field.get_default(call_default_factory=True):
            names_set.add(name)
        values[name] = value
    if not isinstance(model, Section):
        names_set = model.model_fields_set
    return model.model_construct(names_set, **values)
