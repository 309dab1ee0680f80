"""The messages of a GraphDef, with TensorFlow's field numbers and names.

Every field is listed, used or not, so that a text graph is parsed strictly and a misspelt field is an error.
"""

from mmrt import dtypes
from mmrt._proto import message_classes

REFERENCE = 100  # added to a DataType to mean a reference to a variable of that type
NARROW = {29: "INT4", 30: "UINT4", 31: "INT2", 32: "UINT2", 33: "FLOAT4E2M1"}  # by number, the keys of narrow.PACKED

_DATA_TYPES = {dtype.proto_name: dtype.code for dtype in dtypes.ALL if dtype.proto_name}
_DATA_TYPES |= {"DT_INT4": 29, "DT_UINT4": 30, "DT_INT2": 31, "DT_UINT2": 32, "DT_FLOAT4_E2M1FN": 33}

_FULL_TYPES = {  # runs of consecutive numbers
    0: "UNSET VAR ANY PRODUCT NAMED",
    20: "FOR_EACH",
    100: "CALLABLE",
    200: "BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64",
    209: "HALF FLOAT DOUBLE COMPLEX64 COMPLEX128 STRING BFLOAT16",
    1000: "TENSOR ARRAY OPTIONAL LITERAL ENCODED SHAPE_TENSOR",
    10102: "DATASET RAGGED ITERATOR",
    10202: "MUTEX_LOCK LEGACY_VARIANT",
}

_ENUMS = {
    "DataType": {
        "DT_INVALID": 0,
        **_DATA_TYPES,
        **{f"{name}_REF": code + REFERENCE for name, code in _DATA_TYPES.items()},
    },
    "FullTypeId": {
        f"TFT_{name}": number for first, run in _FULL_TYPES.items() for number, name in enumerate(run.split(), first)
    },
}

_MESSAGES = {
    "GraphDef": """1:node:NodeDef* 2:library:FunctionDefLibrary 3:version:int32 4:versions:VersionDef
        5:debug_info:GraphDebugInfo""",
    "VersionDef": "1:producer:int32 2:min_consumer:int32 3:bad_consumers:int32*",
    "NodeDef": """1:name:string 2:op:string 3:input:string* 4:device:string 5:attr:string>AttrValue
        6:experimental_debug_info:NodeDebugInfo 7:experimental_type:FullTypeDef""",
    "AttrValue": """1:list:ListValue? 2:s:bytes? 3:i:int64? 4:f:float? 5:b:bool? 6:type:DataType?
        7:shape:TensorShapeProto? 8:tensor:TensorProto? 9:placeholder:string? 10:func:NameAttrList?""",
    "ListValue": """2:s:bytes* 3:i:int64* 4:f:float* 5:b:bool* 6:type:DataType* 7:shape:TensorShapeProto*
        8:tensor:TensorProto* 9:func:NameAttrList*""",
    "NameAttrList": "1:name:string 2:attr:string>AttrValue",
    "TensorShapeProto": "2:dim:Dim* 3:unknown_rank:bool",
    "Dim": "1:size:int64 2:name:string",
    "TensorProto": """1:dtype:DataType 2:tensor_shape:TensorShapeProto 3:version_number:int32 4:tensor_content:bytes
        5:float_val:float* 6:double_val:double* 7:int_val:int32* 8:string_val:bytes* 9:scomplex_val:float*
        10:int64_val:int64* 11:bool_val:bool* 12:dcomplex_val:double* 13:half_val:int32*
        14:resource_handle_val:ResourceHandleProto* 15:variant_val:VariantTensorDataProto* 16:uint32_val:uint32*
        17:uint64_val:uint64* 18:float8_val:bytes""",
    "ResourceHandleProto": """1:device:string 2:container:string 3:name:string 4:hash_code:uint64
        5:maybe_type_name:string 6:dtypes_and_shapes:DtypeAndShape*""",
    "DtypeAndShape": "1:dtype:DataType 2:shape:TensorShapeProto",
    "VariantTensorDataProto": "1:type_name:string 2:metadata:bytes 3:tensors:TensorProto*",
    "FullTypeDef": "1:type_id:FullTypeId 2:args:FullTypeDef* 3:s:string? 4:i:int64?",
    "FunctionDefLibrary": "1:function:FunctionDef* 2:gradient:GradientDef* 3:registered_gradients:RegisteredGradient*",
    "FunctionDef": """1:signature:OpDef 3:node_def:NodeDef* 4:ret:string>string 5:attr:string>AttrValue
        6:control_ret:string>string 7:arg_attr:uint32>ArgAttrs 8:resource_arg_unique_id:uint32>uint32""",
    "ArgAttrs": "1:attr:string>AttrValue",
    "GradientDef": "1:function_name:string 2:gradient_func:string",
    "RegisteredGradient": "1:gradient_func:string 2:registered_op_type:string",
    "OpDef": """1:name:string 2:input_arg:ArgDef* 3:output_arg:ArgDef* 4:attr:AttrDef* 5:summary:string
        6:description:string 8:deprecation:OpDeprecation 16:is_aggregate:bool 17:is_stateful:bool
        18:is_commutative:bool 19:allows_uninitialized_input:bool 20:control_output:string*
        21:is_distributed_communication:bool""",
    "ArgDef": """1:name:string 2:description:string 3:type:DataType 4:type_attr:string 5:number_attr:string
        6:type_list_attr:string 7:handle_data:DtypeAndShape* 16:is_ref:bool 17:experimental_full_type:FullTypeDef""",
    "AttrDef": """1:name:string 2:type:string 3:default_value:AttrValue 4:description:string 5:has_minimum:bool
        6:minimum:int64 7:allowed_values:AttrValue""",
    "OpDeprecation": "1:version:int32 2:explanation:string",
    "NodeDebugInfo": "1:original_node_names:string* 2:original_func_names:string*",
    "GraphDebugInfo": """1:files:string* 2:traces:string>StackTrace 4:frames_by_id:fixed64>FileLineCol
        5:name_to_trace_id:string>fixed64 6:traces_by_id:fixed64>StackTrace""",
    "StackTrace": "1:file_line_cols:FileLineCol* 2:frame_id:fixed64*",
    "FileLineCol": "1:file_index:int32 2:line:int32 3:col:int32 4:func:string 5:code:string",
}

GraphDef = message_classes(_MESSAGES, _ENUMS)["GraphDef"]
