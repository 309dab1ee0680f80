"""Stateless random ops. `test_state.py` has those with state."""

import numpy as np

from tests.support.cases import INTEGERS, case
from tests.support.cases.tensors import REALS, WIDE, shape, tensor


def seed(d):
    return {"seed": d.rng.integers(-(2**40), 2**40, 2).astype(d.pick(*INTEGERS))}


def key_and_counter(d):
    key, *counter = d.rng.integers(0, 2**64, 3, np.uint64)
    if d.chance():  # about to carry into the upper half
        counter[0] = 2**64 - 2
    return {"key": np.uint64([key]), "counter": np.uint64(counter), "alg": d.pick(1, 3)}


def sizes(d):
    return {"shape": np.array(d.pick(shape(d), shape(d), [700]), d.pick(*INTEGERS))}


def bounds(d):
    dtype = np.dtype(d.pick(*INTEGERS))
    low, high = d.pick((-3, 9), (0, 1), (np.iinfo(dtype).min, np.iinfo(dtype).max))
    return {"minval": dtype.type(low), "maxval": dtype.type(high)}


def logits(d):
    x = tensor(d, (d.pick(0, 1, 3), d.size(9)), WIDE)
    x[:, 1:2] = d.pick(0, -np.inf)
    return {"logits": x, "num_samples": d.pick(0, 1, 6), "output_dtype": d.pick("int32", "int64")}


def versions(names, make):
    case(names)(lambda d: sizes(d) | seed(d) | make(d))
    case(" ".join(f"{name}V2" for name in names.split()))(lambda d: sizes(d) | key_and_counter(d) | make(d))


versions(
    "StatelessRandomUniform StatelessRandomNormal StatelessTruncatedNormal",
    lambda d: {"dtype": np.dtype(d.pick(*REALS))},
)
versions("StatelessRandomUniformInt", bounds)
versions("StatelessRandomUniformFullInt", lambda d: {"dtype": d.pick("int32", "int64", "uint32", "uint64")})
case("StatelessMultinomial")(lambda d: logits(d) | seed(d))
case("StatelessShuffle")(lambda d: {"value": tensor(d, d.pick(shape(d), [50]), ("f4", object)), **key_and_counter(d)})
case("StatelessRandomGetKeyCounter StatelessRandomGetKeyCounterAlg")(seed)
case("StatelessRandomGetAlg")(lambda d: {})
