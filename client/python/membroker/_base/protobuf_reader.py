"""Reads the fields of a serialised protobuf message by their numbers, without protobuf's package.

The build imports this file on its own, so it must import nothing of membroker's.
"""

import re

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}  # In bytes, by wire type.
_NO_LIMIT = 2**64 - 1

# What mb::Printable escapes: control characters, those that alter the layout, and invalid UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\udc80-\udcff]")


def _escape(match: re.Match[str]) -> str:
    return "".join(f"\\x{byte:02x}" for byte in match[0].encode(errors="surrogateescape"))


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    """Returns the number that starts at `at`, and where it ends."""
    value = shift = 0
    while at < len(data):
        byte = data[at]
        at += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
        shift += 7
    raise ValueError("the message ends inside a number")


class Message:
    """One message. An absent field reads as zero or empty. Malformed data raises ValueError."""

    def __init__(self, data: bytes) -> None:
        self._numbers: dict[int, int] = {}
        self._chunks: dict[int, list[bytes]] = {}
        at = 0
        while at < len(data):
            key, at = _read_varint(data, at)
            field, wire_type = divmod(key, 8)
            if wire_type == _VARINT:
                self._numbers[field], at = _read_varint(data, at)
            elif wire_type == _LENGTH_DELIMITED:
                size, at = _read_varint(data, at)
                self._chunks.setdefault(field, []).append(data[at : at + size])
                at += size
            elif wire_type in _FIXED_SIZES:
                at += _FIXED_SIZES[wire_type]
            else:
                raise ValueError(f"field {field} has the unknown wire type {wire_type}")
        if at > len(data):
            raise ValueError("the message ends inside a field")

    def has(self, field: int) -> bool:
        return field in self._numbers or field in self._chunks

    def flag(self, field: int) -> bool:
        return self.unsigned(field) != 0

    def unsigned(self, field: int) -> int:
        return self._numbers.get(field, 0)

    def signed(self, field: int) -> int:
        value = self.unsigned(field)
        return value - 2**64 if value >= 2**63 else value

    def limit(self, field: int) -> int | None:
        """None stands for no limit."""
        value = self.unsigned(field)
        return None if value == _NO_LIMIT else value

    def text(self, field: int) -> str:
        return (self.texts(field) or [""])[-1]

    def texts(self, field: int) -> list[str]:
        """Unprintable characters are escaped, as they are in the command's JSON."""
        return [
            _UNPRINTABLE.sub(_escape, data.decode(errors="surrogateescape"))
            for data in self._chunks.get(field, [])
        ]

    def message(self, field: int) -> "Message":
        return Message(b"".join(self._chunks.get(field, [])))

    def messages(self, field: int) -> list["Message"]:
        return [Message(data) for data in self._chunks.get(field, [])]
