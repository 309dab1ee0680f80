"""tf.train.Example and SequenceExample messages, written by protobuf without TensorFlow."""

from mmrt._proto import message_classes

MESSAGES = message_classes(
    {
        "BytesList": "1:value:bytes*",
        "FloatList": "1:value:float*",
        "Int64List": "1:value:int64*",
        "Feature": "1:bytes_list:BytesList? 2:float_list:FloatList? 3:int64_list:Int64List?",
        "Features": "1:feature:string>Feature",
        "FeatureList": "1:feature:Feature*",
        "FeatureLists": "1:feature_list:string>FeatureList",
        "SequenceExample": "1:context:Features 2:feature_lists:FeatureLists",
    }
)
_LISTS = {bytes: "bytes_list", float: "float_list", int: "int64_list"}


def feature(values):
    """None gives a feature of no kind, and an empty list one of integers."""
    fields = {} if values is None else {_LISTS[type(values[0]) if values else int]: {"value": values}}
    return MESSAGES["Feature"](**fields)


def message(features, lists=None):
    """Without `lists`, these are also the bytes of an Example."""
    made = MESSAGES["SequenceExample"]()
    for key, values in features.items():
        made.context.feature[key].CopyFrom(feature(values))
    for key, steps in (lists or {}).items():
        made.feature_lists.feature_list[key].feature.extend(map(feature, steps))
    return made.SerializeToString(deterministic=True)
