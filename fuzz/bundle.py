"""TensorFlow's checkpoints: an input is the index, two shards and the file `checkpoint`."""

from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np

from fuzz._weights import TENSORS, use, write_files
from mmrt.formats.tensorflow import table
from mmrt.formats.tensorflow.checkpoint import INDEX_MESSAGES
from tests.support import saved_models
from tests.support.forged import SEPARATOR, joined

FILES = "model.index", "model.data-00000-of-00002", "model.data-00001-of-00002", "checkpoint"
STATE = b'model_checkpoint_path: "/runs/model"\nall_model_checkpoint_paths: "model"\n'


def seeds(folder: Path) -> Iterator[bytes]:
    boxes = [[(0, 1), (0, 3)], [(1, 1), (0, 1)], [(1, 1), (1, 2)]]
    keys = [b"\0v\0\1\1\2" + bytes(0x80 + number for span in box for number in span) for box in boxes]
    pieces = {key: np.ones([length for _, length in box], np.float32) for key, box in zip(keys, boxes, strict=True)}
    others = {"words": np.array([b"", b"a\0"], object), "variant": np.frombuffer(b"\2ab....", np.uint8)}
    index = {}

    def edit(stored: dict) -> None:
        extents = [{"extent": [{"start": start, "length": length} for start, length in box]} for box in boxes]
        stored[b"v"] = INDEX_MESSAGES["Stored"](dtype=1, shape={"dim": [{"size": 2}, {"size": 3}]}, slices=extents)
        stored[b"variant"].dtype = 21
        index.update(stored)

    for options in ({"compress": True}, {"order": "big"}, {}):
        saved_models.write_bundle(folder / "model", TENSORS | pieces | others, 2, edit=edit, **options)
        whole, *shards = ((folder / name).read_bytes() for name in FILES[:3])
        yield joined(whole, *shards, STATE)
    yield joined(saved_models.block([(key, index[key].SerializeToString()) for key in sorted(index)]), *shards)


def run(data: bytes, folder: Path) -> None:
    index, *others = data.split(SEPARATOR)
    if len(others) == 2:  # one block, whose size can then change
        index, others = saved_models.table([(b"z", index)]), [*others, STATE]
    write_files(joined(index, *others), folder, *FILES)
    with mock.patch.object(table, "masked", lambda crc: mock.ANY):
        use(folder / "checkpoint")
