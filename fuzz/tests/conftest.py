from tests.conftest import _spare_the_real_home, compiler_bugs, home, rng  # noqa: F401
