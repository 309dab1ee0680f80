"""The pages whose examples need TensorFlow, torch or a server. test_ray.py follows sharing.md."""

import pytest

from tests.support import text_models
from tests.support.manual import PAGES, blocks, follow, plain_blocks

EXTERNAL = {page for page in PAGES if blocks(page) != plain_blocks(page)}


@pytest.mark.parametrize("page", sorted(EXTERNAL - {"docs/embedding.md", "docs/sharing.md", "docs/weights.md"}))
def test_the_examples_run(page, tmp_path):
    follow(page, blocks(page), tmp_path)


def test_the_examples_of_weights_run_beside_a_hugging_face_folder(tmp_path):
    from transformers import GPT2Config, GPT2Model

    GPT2Model(GPT2Config(n_embd=12, n_layer=1)).save_pretrained(tmp_path / "gpt2")
    follow("docs/weights.md", blocks("docs/weights.md"), tmp_path)


def test_the_example_service_starts_and_answers(isolated, tmp_path):
    for name in ("embedder", "reranker"):
        text_models.write(tmp_path / name, name, 1)
    printed = follow("docs/embedding.md", blocks("docs/embedding.md"), tmp_path, isolated)
    assert all(part in printed for part in ('{"embeddings":[[', '{"scores":[', 'mmrt_runs_total{name="embedder"'))
