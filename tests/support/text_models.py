"""Tiny stand-ins for the example service's two models, each an ONNX file with its tokenizer beside it."""

import numpy as np

from tests.support.onnx_models import Graph

WORDS = ["[PAD]", "[UNK]", "red", "green", "blue", "fish"]


def table(seed, width=8):
    return np.random.default_rng(seed).standard_normal((len(WORDS), width), np.float32)


def write(folder, name, seed, width=8):
    """The "embedder" gives each token's row of the table. The "reranker" sums the first column over the second text."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder.mkdir(parents=True)
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    g = Graph()
    ids, mask, types = (g.input([[0]], ["b", "n"], key) for key in ("input_ids", "attention_mask", "token_type_ids"))
    output = g.Gather(table(seed, width), ids)
    if name == "reranker":
        output = g.ReduceSum(g.Mul(output, g.Unsqueeze(g.Cast(g.Mul(mask, types), to=1), [2])), [1], keepdims=0)
    return g.save([output], folder / "model.onnx")


def sums(texts, seed, width=8):
    return np.array([table(seed, width)[[*map(WORDS.index, text.split())]].sum(0) for text in texts])
