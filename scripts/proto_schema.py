"""Reads the messages and enumerations of .proto files, for the build's code generators."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from membroker._base.protobuf_reader import Message
else:
    # The package cannot be imported before it is built.
    sys.path.append(str(Path(__file__).parents[1] / "client/python/membroker/_base"))
    from protobuf_reader import Message

# Numbers of google/protobuf/descriptor.proto.
INT64, UINT64, INT32, BOOL, STRING, MESSAGE, BYTES, UINT32, ENUM = 3, 4, 5, 8, 9, 11, 12, 13, 14
LABEL_REPEATED = 3


@dataclass(frozen=True)
class ProtoField:
    name: str
    number: int
    kind: int
    type_name: str  # Of a message or an enumeration, without the package.
    repeated: bool
    oneof: int | None  # An `optional` field has a oneof of its own.

    @property
    def optional(self) -> bool:
        return self.oneof is not None


@dataclass(frozen=True)
class ProtoFile:
    name: str
    imports: list[str]
    messages: dict[str, list[ProtoField]]
    enums: dict[str, dict[str, int]]


def read_field(field: Message) -> ProtoField:
    return ProtoField(
        name=field.text(1),
        number=field.unsigned(3),
        kind=field.unsigned(5),
        type_name=field.text(6).rpartition(".")[2],
        repeated=field.unsigned(4) == LABEL_REPEATED,
        oneof=field.unsigned(9) if field.has(9) else None,
    )


def read_files(descriptor_set: Path) -> list[ProtoFile]:
    """Reads what `protoc --descriptor_set_out` has written."""
    return [
        ProtoFile(
            name=file.text(1),
            imports=file.texts(3),
            messages={
                message.text(1): [read_field(field) for field in message.messages(2)]
                for message in file.messages(4)
            },
            enums={
                enum.text(1): {value.text(1): value.signed(2) for value in enum.messages(2)}
                for enum in file.messages(5)
            },
        )
        for file in Message(descriptor_set.read_bytes()).messages(1)
    ]
