"""Protobuf message classes from a table, in a private pool: no protoc, and no clash with TensorFlow's own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Message = Any

_Field = descriptor_pb2.FieldDescriptorProto


def message_classes(
    messages: Mapping[str, str], enums: Mapping[str, Mapping[str, int]] | None = None
) -> dict[str, Any]:
    """Return a proto3 class for each message.

    A message is a list of fields, each `number:name:type`. `type*` repeats, `key>type` is a map, and the fields
    written `type?` make up the message's oneof, which is called `value`.
    """
    enums = enums or {}
    file = descriptor_pb2.FileDescriptorProto(name="mmrt.proto", package="mmrt", syntax="proto3")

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
            field.type = _Field.TYPE_ENUM if kind in enums else _Field.TYPE_MESSAGE
            field.type_name = f".mmrt.{kind}"

    for name, values in enums.items():
        enum = file.enum_type.add(name=name)
        for label, number in values.items():
            enum.value.add(name=label, number=number)
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for field in fields.split():
            number_text, field_name, kind = field.split(":")
            add_field(message, int(number_text), field_name, kind)

    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"mmrt.{name}")) for name in messages}
