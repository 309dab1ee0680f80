"""Each op against TensorFlow's own kernel, on seeded inputs."""

import os
from importlib import import_module
from pkgutil import iter_modules

import pytest

import mmrt
from mmrt.graph import schema
from mmrt.ops.registry import builtin_ops
from tests.external import cases
from tests.external.cases import CASES, TESTED_ELSEWHERE, Draw
from tests.support import assert_matches

SEEDS = int(os.environ.get("MMRT_TEST_SEEDS", "8"))

for module in iter_modules(cases.__path__):
    import_module(f"{cases.__name__}.{module.name}")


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
    assert not set(builtin_ops()) - CASES.keys() - TESTED_ELSEWHERE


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
