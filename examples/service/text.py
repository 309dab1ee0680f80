"""From texts to embeddings or scores, with an ONNX export of a BERT-like model and the tokenizer.json beside it."""

from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


class TextModel:
    def __init__(self, session, inputs, path):
        self.session, self.inputs = session, list(inputs)
        self.tokenizer = Tokenizer.from_file(str(Path(path).with_name("tokenizer.json")))
        self.tokenizer.enable_truncation(256)
        self.tokenizer.enable_padding(**(self.tokenizer.padding or {}) | {"length": None})  # to the longest

    def run(self, texts):
        encoded = self.tokenizer.encode_batch(texts)
        feeds = {name: np.array([getattr(each, FIELDS[name]) for each in encoded]) for name in self.inputs}
        return self.session.run(None, feeds)[0], feeds["attention_mask"]

    def embed(self, texts):
        tokens, mask = self.run(texts)
        sums = np.einsum("bth,bt->bh", tokens, mask.astype(tokens.dtype))
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def rerank(self, pairs):
        return self.run(pairs)[0][:, 0]
