from mmrt.dtypes import Array

def words(texts: Array) -> tuple[Array, Array]: ...
def ngrams(
    tokens: Array,
    lengths: Array,
    windows: list[tuple[int, int]],
    whole: int | None,
    separator: bytes,
    left: bytes,
    right: bytes,
) -> tuple[Array, Array]: ...
