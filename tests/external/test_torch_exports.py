"""Hugging Face's architectures, from both of torch's exporters, give torch's answers at sizes that were not traced.

These are small, with seeded weights. `python -m benchmarks.torch_exports` checks the published ones.
"""

import pytest

from tests.support.programs import narrow_everything

ENCODER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
WHISPER = {
    **{f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in (("layers", 1), ("attention_heads", 2))},
    **{"d_model": 32, "max_source_positions": 10, "num_mel_bins": 8, "vocab_size": 50, "pad_token_id": 0},
}
SMALL = {
    "cross-encoder": ENCODER | {"vocab_size": 50},
    "vit": ENCODER | {"image_size": 32},
    "resnet-50": {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1], "image_size": 32},
    "whisper-encoder": WHISPER,
    "whisper-decoder": WHISPER,
    "distilgpt2": {"n_embd": 32, "n_layer": 1, "n_head": 2, "vocab_size": 50},
}


@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
@pytest.mark.parametrize("name", SMALL)
def test_an_export_gives_torchs_answers(name, exporter, tmp_path, monkeypatch):
    import torch
    import transformers

    from benchmarks.torch_exports import MODELS, distance, export

    torch.manual_seed(0)
    loader = getattr(transformers, MODELS[name].loader)
    task = MODELS[name].task(loader(loader.config_class(**SMALL[name], initializer_range=0.2)))
    export(task, tmp_path / "model.onnx", exporter)
    assert distance(task, tmp_path / "model.onnx") < 1e-4
    narrow_everything(monkeypatch)
    assert 1e-5 < distance(task, tmp_path / "model.onnx", "int16") < 2e-3
