"""The protocol's messages, as far as the gateway uses them.

They are built at import, in a pool of their own. So no generated code ties the gateway to one
release of protobuf, or clashes with a client library's copy of the same messages.
"""

from __future__ import annotations

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto

# A field is "number name type". A type that ends in [] is repeated, one in {} is a map from
# strings, and one in ? is a member of the message's oneof.
_MESSAGES = {
    "Empty": "",
    "Flag": "1 value bool",
    "ModelName": "1 name string, 2 version string",
    "RequestName": "1 model_name string, 3 id string",
    "HealthCheckResponse": "1 status int32",
    "ServerMetadata": "1 name string, 2 version string, 3 extensions string[]",
    "TensorMetadata": "1 name string, 2 datatype string, 3 shape int64[]",
    "ModelMetadata": "1 name string, 2 versions string[], 3 platform string, "
    "4 inputs TensorMetadata[], 5 outputs TensorMetadata[], 6 properties string{}",
    "ModelInput": "1 name string, 2 data_type DataType, 4 dims int64[]",
    "ModelOutput": "1 name string, 2 data_type DataType, 3 dims int64[]",
    "ModelParameter": "1 string_value string",
    "ModelConfig": "1 name string, 2 platform string, 4 max_batch_size int32, "
    "5 input ModelInput[], 6 output ModelOutput[], 14 parameters ModelParameter{}",
    "ModelConfigResponse": "1 config ModelConfig",
    "ModelIndex": "1 name string, 2 version string, 3 state string",
    "RepositoryIndex": "1 models ModelIndex[]",
    "Parameter": "1 bool_param bool?, 2 int64_param int64?, 3 string_param string?, "
    "4 double_param double?, 5 uint64_param uint64?",
    "Contents": "1 bool_contents bool[], 2 int_contents int32[], 3 int64_contents int64[], "
    "4 uint_contents uint32[], 5 uint64_contents uint64[], 6 fp32_contents float[], "
    "7 fp64_contents double[], 8 bytes_contents bytes[]",
    "Tensor": "1 name string, 2 datatype string, 3 shape int64[], 4 parameters Parameter{}, "
    "5 contents Contents",
    "RequestedOutput": "1 name string, 2 parameters Parameter{}",
    "InferRequest": "1 model_name string, 2 model_version string, 3 id string, "
    "4 parameters Parameter{}, 5 inputs Tensor[], 6 outputs RequestedOutput[], "
    "7 raw_input_contents bytes[]",
    "InferResponse": "1 model_name string, 2 model_version string, 3 id string, "
    "4 parameters Parameter{}, 5 outputs Tensor[], 6 raw_output_contents bytes[]",
    "StreamResponse": "1 error_message string, 2 infer_response InferResponse",
}
_DATA_TYPES = (
    "INVALID BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 STRING BF16"
)


def _add_field(message: descriptor_pb2.DescriptorProto, number: str, name: str, kind: str) -> None:
    field = message.field.add(name=name, number=int(number), label=_Field.LABEL_OPTIONAL)
    if kind.endswith("{}"):
        entry = message.nested_type.add(name=f"{name.capitalize()}Entry")
        entry.options.map_entry = True
        _add_field(entry, "1", "key", "string")
        _add_field(entry, "2", "value", kind[:-2])
        kind = f"{entry.name}[]"
    if kind.endswith("[]"):
        field.label = _Field.LABEL_REPEATED
    if kind.endswith("?"):
        field.oneof_index = 0
        if not message.oneof_decl:
            message.oneof_decl.add(name="choice")
    if (kind := kind.rstrip("[]?")).islower():
        field.type = _Field.Type.Value(f"TYPE_{kind.upper()}")
    else:
        field.type_name = kind


def _build() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="gateway.proto", syntax="proto3")
    data_type = file.enum_type.add(name="DataType")
    for number, name in enumerate(_DATA_TYPES.split()):
        data_type.value.add(name=f"TYPE_{name}", number=number)
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field in filter(None, fields.split(", ")):
            _add_field(message, *field.split())
    built = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString())
    return {x: message_factory.GetMessageClass(built.message_types_by_name[x]) for x in _MESSAGES}


MESSAGES = _build()
"""The class of each message, by its name."""
