"""The text file `checkpoint`, which names the latest checkpoint in its folder."""

from __future__ import annotations

import ntpath

from mmrt._proto import message_classes
from mmrt.formats.opened import Opened
from mmrt.formats.tensorflow.checkpoint import read_prefix
from mmrt.formats.tensorflow.messages import parse
from mmrt.storage.package import Package

_State = message_classes({"CheckpointState": "1:model_checkpoint_path:string"})["CheckpointState"]


def read(opened: Opened) -> Package:
    # The path is often absolute, and of the machine that trained the model, which may have run Windows.
    if not (path := parse(opened, _State).model_checkpoint_path):
        raise ValueError("it has no model_checkpoint_path")
    prefix = ntpath.basename(path)
    if prefix == "." and not opened.has_sibling("..index"):  # an empty prefix, relative to its folder
        prefix = ""
    return read_prefix(opened, prefix)
