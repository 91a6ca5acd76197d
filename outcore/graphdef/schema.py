"""The few fields of TensorFlow's GraphDef messages that outcore reads."""

from __future__ import annotations

from functools import cache
from typing import Any

from outcore.base.extras import require

Message = Any  # The classes are made at run time.

# These are TensorFlow's DataType names, in the order of their numbers.
_TYPES = """
    INVALID FLOAT DOUBLE INT32 UINT8 INT16 INT8 STRING COMPLEX64 INT64 BOOL QINT8 QUINT8 QINT32
    BFLOAT16 QINT16 QUINT16 UINT16 COMPLEX128 HALF RESOURCE VARIANT UINT32 UINT64 FLOAT8_E5M2
    FLOAT8_E4M3FN FLOAT8_E4M3FNUZ FLOAT8_E4M3B11FNUZ FLOAT8_E5M2FNUZ INT4 UINT4 INT2 UINT2
    FLOAT4_E2M1FN
"""
TYPE_NAMES = {number: f"DT_{name}" for number, name in enumerate(_TYPES.split())}
TYPE_NAMES |= {number + 100: f"{name}_REF" for number, name in TYPE_NAMES.items() if number}

_MESSAGES = {
    "GraphDef": {"node": (1, "repeated NodeDef")},
    "NodeDef": {
        "name": (1, "string"),
        "op": (2, "string"),
        "input": (3, "repeated string"),
        "attr": (5, "repeated Attr"),  # A map is stored as a list of pairs.
    },
    "Attr": {"key": (1, "string"), "value": (2, "AttrValue")},
    "AttrValue": {
        "s": (2, "bytes"),
        "i": (3, "int64"),
        "f": (4, "float"),
        "b": (5, "bool"),
        "type": (6, "DataType"),
        "shape": (7, "TensorShapeProto"),
        "tensor": (8, "TensorProto"),
    },
    "TensorShapeProto": {"dim": (2, "repeated Dim"), "unknown_rank": (3, "bool")},
    "Dim": {"size": (1, "int64"), "name": (2, "string")},
    "TensorProto": {
        "dtype": (1, "DataType"),
        "tensor_shape": (2, "TensorShapeProto"),
        "version_number": (3, "int32"),
        "tensor_content": (4, "bytes"),
        "float_val": (5, "repeated float"),
        "double_val": (6, "repeated double"),
        "int_val": (7, "repeated int32"),
        "scomplex_val": (9, "repeated float"),
        "int64_val": (10, "repeated int64"),
        "bool_val": (11, "repeated bool"),
        "dcomplex_val": (12, "repeated double"),
        "half_val": (13, "repeated int32"),
        "uint32_val": (16, "repeated uint32"),
        "uint64_val": (17, "repeated uint64"),
    },
}

# These fields of TensorFlow's are skipped. That loses no values, because a needed node is refused
# if it has an attribute or a dtype that uses one.
SKIPPED = {
    "GraphDef": {"versions", "version", "library", "debug_info"},
    "NodeDef": {"device", "experimental_debug_info", "experimental_type"},
    "AttrValue": {"list", "func", "placeholder"},
    "TensorProto": {"string_val", "resource_handle_val", "variant_val", "float8_val"},
}


def protobuf(module: str) -> Any:
    """Import a module of google.protobuf, or name the extra that brings it."""
    return require(f"google.protobuf.{module}", "graphdef", "Reading a TensorFlow graph")


@cache
def graph_class() -> type[Message]:
    """GraphDef, in a pool of its own so that it cannot clash with TensorFlow's."""
    descriptors = protobuf("descriptor_pb2")
    fields = descriptors.FieldDescriptorProto
    file = descriptors.FileDescriptorProto(name="graphdef.proto", syntax="proto3")
    types = [{"name": name, "number": number} for number, name in TYPE_NAMES.items()]
    file.enum_type.add(name="DataType", value=types)
    for message_name, declared in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, (number, declaration) in declared.items():
            *repeated, kind = declaration.split()
            label = fields.LABEL_REPEATED if repeated else fields.LABEL_OPTIONAL
            field = message.field.add(name=name, number=number, label=label)
            if kind.islower():
                field.type = fields.Type.Value(f"TYPE_{kind.upper()}")
            else:
                field.type = fields.TYPE_MESSAGE if kind in _MESSAGES else fields.TYPE_ENUM
                field.type_name = f".{kind}"
        if message_name == "AttrValue":
            message.oneof_decl.add(name="kind")
            for field in message.field:
                field.oneof_index = 0
    pool = protobuf("descriptor_pool").DescriptorPool()
    pool.Add(file)
    return protobuf("message_factory").GetMessageClass(pool.FindMessageTypeByName("GraphDef"))
