"""Changing the values in a spec's text, and leaving its comments and layout as they are.

The text is cut and joined at the parser's marks. A YAML library's own round trip would change what
`document.py` reads: it writes `null` as nothing, and `{micro_batch}` as a mapping.
"""

import json
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from hpcbench.errors import InputError
from hpcbench.spec.document import parse_document, parse_flag
from hpcbench.units import format_duration

KeyPath = tuple[str, ...]
"""The names that lead to a value. A name may hold dots, as those under `grid.vary` do."""

_ABSENT = object()


def with_values(text: str, values: Mapping[str, Any]) -> str:
    """`text`, changed so that it holds `values`.

    Where that cannot be done in place, as with a changed value that an alias shares, the values
    are written afresh.
    """
    afresh = "".join(f"{line}\n" for line in _lines(values, "", ""))
    wanted = _parse(afresh)
    with suppress(InputError, YAMLError):
        text = text.replace("\xa0", " ")
        for path in list(differing_paths(_parse(text), wanted)):
            text = _spliced(text, path, wanted)
        if _parse(text) == wanted:
            return text
    return afresh


def differing_paths(one: Mapping[str, Any], other: Mapping[str, Any]) -> Iterator[KeyPath]:
    """Where two nested mappings differ, also by a key that only one of them has."""
    for name in {**other, **one}:
        first, second = one.get(name, _ABSENT), other.get(name, _ABSENT)
        if isinstance(first, dict) and isinstance(second, dict) and second:
            yield from ((name, *path) for path in differing_paths(first, second))
        elif first != second:
            yield (name,)


def as_yaml(value: Any, key: str = "") -> str:
    """One line of YAML, which is read as `value` under that dotted key."""
    if isinstance(value, dict):
        pairs = (f"{as_yaml(name)}: {as_yaml(value[name], f'{key}.{name}')}" for name in value)
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(as_yaml(item, key) for item in value)}]"
    if isinstance(value, timedelta):
        value = format_duration(value)
    is_word = isinstance(value, str) and re.fullmatch(r"[\w/][\w./@+-]*", value)
    if is_word and parse_flag(key, value).values == value:
        return str(value)
    text = json.dumps(value, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in text)


def _parse(text: str) -> dict[str, Any]:
    values: dict[str, Any] = parse_document(text, "the spec").values
    return values


def _lines(values: Mapping[str, Any], parent: str, indent: str) -> Iterator[str]:
    for name, value in values.items():
        key = f"{parent}.{name}".lstrip(".")
        if isinstance(value, dict) and value:
            yield f"{indent}{as_yaml(name)}:"
            yield from _lines(value, key, f"{indent}  ")
        else:
            yield f"{indent}{as_yaml(name)}: {as_yaml(value, key)}"


def _spliced(text: str, path: KeyPath, wanted: dict[str, Any]) -> str:
    """`text` with the entry at `path` added, replaced or removed, as `wanted` has it."""
    with warnings.catch_warnings(action="ignore"):
        mapping = YAML(typ="safe", pure=True).compose(text)
    *sections, name = path
    for section in sections:
        mapping = next((value for key, value in mapping.value if key.value == section), None)
        if not isinstance(mapping, MappingNode):
            return text  # it comes from a merge key
        wanted = wanted[section]
    index = next((n for n, (key, _) in enumerate(mapping.value) if key.value == name), None)
    if name not in wanted:
        return text if index is None else _without_entry(text, mapping, index)
    written = as_yaml(wanted[name], ".".join(path))
    if index is None:
        return _with_entry(text, mapping, f"{as_yaml(name)}: {written}")
    key, value = mapping.value[index]
    return f"{text[: key.end_mark.index]}: {written}{text[_end(text, value) :]}"


def _with_entry(text: str, mapping: MappingNode, entry: str) -> str:
    if not mapping.value:
        at = _end(text, mapping) - len("}")
        return text[:at] + entry + text[at:]
    key, value = mapping.value[-1]
    at = _end(text, value)
    if mapping.flow_style:
        return f"{text[:at]}, {entry}{text[at:]}"
    at = _end_of_line(text, at)
    return f"{text[:at]}\n{' ' * key.start_mark.column}{entry}{text[at:]}"


def _without_entry(text: str, mapping: MappingNode, index: int) -> str:
    key, value = mapping.value[index]
    start, end = key.start_mark.index, _end(text, value)
    if not mapping.flow_style:
        start, end = start - key.start_mark.column, _end_of_line(text, end) + 1
    elif index:
        start = _end(text, mapping.value[index - 1][1])
    elif len(mapping.value) > 1:
        end = mapping.value[1][0].start_mark.index
    return text[:start] + text[end:]


def _end(text: str, node: Node) -> int:
    """Just after a value. The parser's own mark for a block lies beyond the comments below it."""
    if isinstance(node, ScalarNode) or getattr(node, "flow_style", False):
        return len(text[: node.end_mark.index].rstrip())
    last = node.value[-1]
    return _end(text, last[1] if isinstance(node, MappingNode) else last)


def _end_of_line(text: str, index: int) -> int:
    return f"{text}\n".index("\n", index)
