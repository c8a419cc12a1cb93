"""Writes the module membroker._status_records from the .proto files. The build runs it.

The module has a dataclass for GetStatusResponse and for each message inside it, and a function that
reads each from its serialised form. The fields are those of `membroker status --json`, so the rules
here follow client/cli/base/json.cc.
"""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from proto_schema import (
    BOOL,
    ENUM,
    INT32,
    INT64,
    MESSAGE,
    STRING,
    UINT32,
    UINT64,
    ProtoField,
    read_files,
)

ROOT = "GetStatusResponse"

# The messages and enumerations that have another name in Python.
PYTHON_NAMES = {
    ROOT: "Status",
    "FailureReason": "Reason",
    "HeapReport": "HeapStatus",
    "MemberReport": "MemberStatus",
}

# The Python type of each scalar, and the method of Message that reads it.
SCALARS = {
    BOOL: ("bool", "flag"),
    INT32: ("int", "signed"),
    INT64: ("int", "signed"),
    STRING: ("str", "text"),
    UINT32: ("int", "unsigned"),
    UINT64: ("int", "unsigned"),
}

HEADER = '''\
"""The records of `status()`. Generated from the .proto files, which document the fields."""

from dataclasses import dataclass

from membroker._base import enums
from membroker._base.errors import NotFoundError
from membroker._base.protobuf_reader import Message
'''

METHODS = {
    "DeviceStatus": """
    def domain(self, name: str) -> DomainStatus:
        for domain in self.domains:
            if domain.name == name:
                return domain
        raise NotFoundError(f"device {self.index} has no domain {name!r}; `domains` lists them")
"""
}


@dataclass(frozen=True)
class Attribute:
    """A field of a dataclass. `value` is the expression that reads it."""

    name: str
    annotation: str
    value: str


Schema = dict[str, list[ProtoField]]


def python_name(name: str) -> str:
    return PYTHON_NAMES.get(name, name)


def attribute_of(field: ProtoField, source: str) -> Attribute:
    """`source` is an expression for the Message that has the field."""
    number, named = field.number, python_name(field.type_name)
    if field.repeated and field.kind == MESSAGE:
        value = f"tuple(map(read_{named}, {source}.messages({number})))"
        return Attribute(field.name, f"tuple[{named}, ...]", value)
    if field.repeated or field.kind not in (MESSAGE, ENUM, *SCALARS):
        sys.exit(f"{__file__} has no rule for the type of the field {field.name!r}; add one")

    if field.kind == MESSAGE:
        annotation, value = named, f"read_{named}({source}.message({number}))"
    elif field.kind == ENUM:
        annotation = f"enums.{named}"
        value = f"{annotation}.from_number({source}.unsigned({number}) % 2**32)"
    elif field.kind == UINT64 and (field.optional or field.name.startswith("max_")):
        annotation, value = "int | None", f"{source}.limit({number})"
    else:
        annotation, method = SCALARS[field.kind]
        value = f"{source}.{method}({number})"
    if field.optional or field.kind == MESSAGE:
        annotation = annotation.removesuffix(" | None") + " | None"
        value = f"{value} if {source}.has({number}) else None"
    return Attribute(field.name, annotation, value)


def is_flattened(message: str, field: ProtoField) -> bool:
    """Whether the fields of the field's own message take its place."""
    return (message, field.name) == ("DeviceStatus", "device")


def attributes_of(schema: Schema, message: str, source: str = "message") -> Iterator[Attribute]:
    for field in schema[message]:
        if is_flattened(message, field):
            yield from attributes_of(schema, field.type_name, f"{source}.message({field.number})")
        elif (message, field.name) == ("DeviceStatus", "waiters"):
            queue = attribute_of(field, source)
            yield Attribute("waiters", "int", f"len({source}.messages({field.number}))")
            yield Attribute("queue", queue.annotation, queue.value)
        else:
            yield attribute_of(field, source)


def messages_inside(schema: Schema, message: str) -> Iterator[str]:
    """Those that need a dataclass, each after the ones that it holds."""
    for field in schema[message]:
        if field.kind == MESSAGE:
            yield from messages_inside(schema, field.type_name)
            if not is_flattened(message, field):
                yield field.type_name


def source_of(schema: Schema, message: str) -> str:
    name, attributes = python_name(message), list(attributes_of(schema, message))
    return (
        f"\n\n@dataclass(frozen=True, slots=True)\nclass {name}:\n"
        + "".join(f"    {each.name}: {each.annotation}\n" for each in attributes)
        + METHODS.get(message, "")
        + f"\n\ndef read_{name}(message: Message) -> {name}:\n    return {name}(\n"
        + "".join(f"        {each.name}={each.value},\n" for each in attributes)
        + "    )\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("descriptor_set", type=Path, help="from protoc --descriptor_set_out")
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    files = read_files(arguments.descriptor_set)
    schema = {name: fields for file in files for name, fields in file.messages.items()}
    messages = dict.fromkeys([*messages_inside(schema, ROOT), ROOT])
    arguments.output.write_text(HEADER + "".join(source_of(schema, each) for each in messages))


if __name__ == "__main__":
    main()
