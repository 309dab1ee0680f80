from mmrt.ops.registry import builtin_ops, find
from tests.support.cases import TESTED_ELSEWHERE, case

TESTED_ELSEWHERE |= {op for op in builtin_ops() if find(op).family == "control"}  # in test_control_flow.py
case("ToBool")(lambda d: {"input": d.array(*d.pick([], [], [0], [2]), dtype=d.pick("i4", "f4", "?"))})
