"""The standard's own tests of single nodes, and the ops that it defines."""

import subprocess
import sys

from tests.support import ROOT

OUT_OF_SCOPE = "ai.onnx.ml", "ai.onnx.preview.training"


def test_every_op_of_the_standard_has_a_rule_or_a_function():
    import onnx

    from mmrt.frontends.onnx.rules import all_rules

    lacking = [
        schema.name
        for schema in onnx.defs.get_all_schemas()
        if schema.domain not in OUT_OF_SCOPE
        and not (schema.has_function or schema.has_context_dependent_function or schema.deprecated)
        and f"{schema.domain or 'ai.onnx'}::{schema.name}" not in all_rules()
    ]
    assert lacking == []


def test_the_manual_lists_the_ops_of_onnx_runtimes_own_domain():
    from mmrt.frontends.onnx.rules import all_rules

    names = sorted(op.removeprefix("com.microsoft::") for op in all_rules() if op.startswith("com.microsoft::"))
    assert " ".join(f"`{name}`" for name in names) in " ".join((ROOT / "docs/ops.md").read_text().split())


def test_no_answer_to_the_standards_node_tests_is_wrong(shared):
    done = subprocess.run([sys.executable, shared / "tools/run_onnx_backend.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert int(done.stdout.splitlines()[-1].split()[0]) >= 1900
