"""Protobuf's wire format, and message classes from a table in a private pool: no protoc, no clash with TensorFlow."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from typing import Any

Message = Any

_VARINT, _FIXED_SIZES, _DELIMITED = 0, {1: 8, 5: 4}, 2  # wire types


def varint(data: bytes | memoryview, at: int) -> tuple[int, int]:
    """Return the number that starts at `at`, and where it ends. Raises ValueError if it does not end."""
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise ValueError(f"the number at offset {at} does not end")


def as_varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + as_varint(number >> 7)


def varints(data: bytes | memoryview, at: int, count: int) -> tuple[list[int], int]:
    """Return `count` numbers in a row, and where they end."""
    values = list(data[at : at + count])
    if len(values) == count and max(values, default=0) < 0x80:
        return values, at + count
    values = []
    for _ in range(count):
        value, at = varint(data, at)
        values.append(value)
    return values, at


def fields(view: memoryview, span: slice) -> Iterator[tuple[int, slice, slice]]:
    """Yield each field of the message at `span`: its number, all its bytes, and those of its value."""
    at = span.start
    while at < span.stop:
        key, start = varint(view, at)
        if key & 7 == _DELIMITED:
            size, start = varint(view, start)
            end = start + size
        elif key & 7 == _VARINT:
            end = varint(view, start)[1]
        elif key & 7 in _FIXED_SIZES:
            end = start + _FIXED_SIZES[key & 7]
        else:
            raise ValueError(f"there is no field at offset {at}")
        if end > span.stop:
            raise ValueError(f"the field at offset {at} passes the end of its message")
        yield key >> 3, slice(at, end), slice(start, end)
        at = end


def spliced(view: memoryview, span: slice, values: Mapping[int, bytes]) -> bytes:
    """Return the message at `span`, with new `values` for the nested messages that start at those offsets."""
    starts = sorted(values)

    def rebuilt(message: slice) -> bytes:
        parts: list[bytes | memoryview] = []
        for number, whole, value in fields(view, message):
            if bisect_left(starts, value.start) == bisect_left(starts, max(value.stop, value.start + 1)):
                parts.append(view[whole])
            else:
                body = values[value.start] if value.start in values else rebuilt(value)
                parts += as_varint(number << 3 | _DELIMITED), as_varint(len(body)), body
        return b"".join(parts)

    return rebuilt(span)


def message_classes(
    messages: Mapping[str, str], enums: Mapping[str, Mapping[str, int]] | None = None, extending: Any = None
) -> dict[str, Any]:
    """Return a proto3 class for each message.

    A message is a list of fields, each `number:name:type`. `type*` repeats, `key>type` is a map, and the fields
    written `type?` make up the message's oneof, which is called `value`. With `extending`, a class from an
    earlier call, a field may also have a type of that call, or be an `Any`.
    """
    from google.protobuf import any_pb2, descriptor_pb2, descriptor_pool, message_factory

    _Field = descriptor_pb2.FieldDescriptorProto
    # Text names the type of an Any in full, so the package must be TensorFlow's.
    file = descriptor_pb2.FileDescriptorProto(name=next(iter(messages)), package="tensorflow", syntax="proto3")
    if extending is None:
        pool = descriptor_pool.DescriptorPool()
    else:
        pool = extending.DESCRIPTOR.file.pool
        pool.AddSerializedFile(any_pb2.DESCRIPTOR.serialized_pb)
        file.dependency.extend([extending.DESCRIPTOR.file.name, any_pb2.DESCRIPTOR.name])

    def add_field(message: Message, number: int, name: str, kind: str) -> None:
        field = message.field.add(name=name, number=number, label=_Field.LABEL_OPTIONAL)
        if ">" in kind:
            entry = message.nested_type.add(name=f"{name.title().replace('_', '')}Entry")
            entry.options.map_entry = True
            key, value = kind.split(">")
            add_field(entry, 1, "key", key)
            add_field(entry, 2, "value", value)
            kind = f"{message.name}.{entry.name}*"
        if kind.endswith("*"):
            field.label = _Field.LABEL_REPEATED
        elif kind.endswith("?"):
            field.oneof_index = 0
            if not message.oneof_decl:
                message.oneof_decl.add(name="value")
        kind = kind.rstrip("*?")
        if kind[0].islower():
            field.type = _Field.Type.Value(f"TYPE_{kind.upper()}")
        else:
            field.type_name = ".google.protobuf.Any" if kind == "Any" else f".tensorflow.{kind}"

    for name, values in (enums or {}).items():
        enum = file.enum_type.add(name=name)
        for label, number in values.items():
            enum.value.add(name=label, number=number)
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for field in fields.split():
            number_text, field_name, kind = field.split(":")
            add_field(message, int(number_text), field_name, kind)

    pool.AddSerializedFile(file.SerializeToString())
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"tensorflow.{name}")) for name in messages
    }
