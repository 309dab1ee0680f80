"""The fuzzer's targets, on a few seeded mutations and without atheris."""

import os

import pytest

import fuzz

MUTATIONS = 10 * int(os.environ.get("MMRT_TEST_SEEDS", "20"))


def mutated(seed, rng):
    data, at = bytearray(seed), rng.integers(len(seed))
    data[at : at + rng.choice([1, 1, 1, 1, 0, 4])] = [rng.choice([0, 255, data[at] ^ 1, rng.integers(256)])]
    return bytes(data)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.external] * hasattr(fuzz.load(name), "EXTERNAL")) for name in fuzz.TARGETS],
)
def test_a_seed_is_accepted_and_its_mutations_raise_only_mmrts_errors(name, tmp_path, rng):
    target = fuzz.load(name)
    seeds = list(target.seeds(tmp_path))
    for seed in seeds:
        target.run(seed, tmp_path)
    outcomes = {fuzz.accepts(target, mutated(seeds[n % len(seeds)], rng), tmp_path) for n in range(MUTATIONS)}
    assert True in outcomes  # or a checksum hides everything behind it
