"""Each op against TensorFlow's own kernel, on seeded inputs."""

import inspect
import os

import pytest

import mmrt
from mmrt import dtypes
from mmrt.formats.tensorflow import schema
from mmrt.formats.tensorflow.tensors import decode_attr
from mmrt.ops.registry import NOTHING, builtin_ops, find, is_inert
from tests.support import assert_matches, cases
from tests.support.cases import CASES, TESTED_ELSEWHERE, Draw

SEEDS = int(os.environ.get("MMRT_TEST_SEEDS", "8"))

cases.import_all()


@pytest.mark.parametrize("op", sorted(CASES))
def test_an_op_matches_tensorflow(op, tf, tmp_path, monkeypatch):
    unoptimised = tf.compat.v1.ConfigProto()
    unoptimised.graph_options.rewrite_options.disable_meta_optimizer = True
    for seed in range(SEEDS):
        with tf.Graph().as_default() as graph:
            made = CASES[op](Draw(seed))
            made = getattr(tf.raw_ops, op)(**made) if isinstance(made, dict) else made
            outputs = tf.nest.flatten(made)[: 3 if op.startswith("FusedBatchNorm") else None]
        assert any(node.type == op for node in graph.get_operations())
        path = tmp_path / f"{seed}.pb"
        path.write_bytes(graph.as_graph_def().SerializeToString())
        with tf.compat.v1.Session(graph=graph, config=unoptimised) as session:
            wanted = session.run(outputs)
        for fold in "01":
            monkeypatch.setenv("MMRT_FOLD", fold)
            for got, want in zip(mmrt.Session(path).run([y.name for y in outputs]), wanted, strict=True):
                assert_matches(got, want, f"seed {seed}")


def test_every_op_without_state_or_chance_is_compared():
    assert sorted(set(builtin_ops()) - CASES.keys() - TESTED_ELSEWHERE) == []


def test_our_schema_has_all_of_tensorflows_fields(tf):
    def fields(message, seen):
        if message.full_name in seen:
            return None
        return {
            (field.number, field.name, field.type): (
                {value.name: value.number for value in field.enum_type.values}
                if field.enum_type
                else field.message_type and fields(field.message_type, {*seen, message.full_name})
            )
            for field in message.fields
        }

    assert fields(schema.GraphDef.DESCRIPTOR, set()) == fields(tf.compat.v1.GraphDef.DESCRIPTOR, set())


def declarations(tf):
    from tensorflow.python.framework import op_def_registry

    return {op: op_def_registry.get(op) for op in builtin_ops()}


def test_every_op_names_and_types_its_outputs_as_tensorflow_does(tf):
    wrong = {}
    for op, declared in declarations(tf).items():
        expected = []
        for output in declared.output_arg:
            kind = output.type_attr or output.type_list_attr or dtypes.BY_CODE[output.type].name
            name = f"{output.name}:" * (len(declared.output_arg) > 1)
            expected.append(name + kind + f"*{output.number_attr}" * bool(output.number_attr))
        attrs = {attr.name for attr in declared.attr}
        returns = find(op).returns or next((key for key in ("dtype", "Tparams", "T") if key in attrs), "")
        stated = [] if returns == NOTHING else returns.split()
        if (
            [each.partition(":")[2] or each for each in stated] != expected
            if len(expected) == 1
            else stated != expected
        ):
            wrong[op] = returns, expected
    assert wrong.keys() == {"VarHandleOp", "TensorArrayV2"}  # here a handle is the variable or the array itself


def test_every_attribute_has_tensorflows_default_and_none_is_left_out(tf):
    wrong = []
    for op, declared in declarations(tf).items():
        named = inspect.signature(find(op).factory).parameters
        for attr in declared.attr if find(op).family != "control" else ():
            given = attr.HasField("default_value")
            default = decode_attr(schema_attr(attr.default_value)) if given else None
            if attr.name not in named:
                takes_all = any(each.kind is each.VAR_KEYWORD for each in named.values())
                handled = takes_all or "type" in attr.type or is_inert(attr.name, None)
            elif isinstance(default, dtypes.DType):
                handled = named[attr.name].default is not inspect.Parameter.empty
                handled = handled and dtypes.lookup(named[attr.name].default).numpy == default.numpy
            else:
                own = named[attr.name].default
                own = (1,) * len(default) if (attr.name, own) == ("dilations", ()) and given else own
                handled = not given or own == (pytest.approx(default) if isinstance(default, float) else default)
            if not handled:
                wrong.append((op, attr.name, default))
    assert not wrong, str(wrong)


def schema_attr(attr):
    return type(schema.GraphDef().node.add().attr[""]).FromString(attr.SerializeToString())
