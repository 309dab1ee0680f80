"""`from_pretrained` gives what transformers' own gives, on weights that workers share."""

import json
import logging
import os
import shutil

import pytest

import mmrt
from mmrt import errors
from tests.core.test_views import copies_in
from tests.support import mappings, write_safetensors

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
TEXT = {"vocab_size": 40_000, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}  # large enough to be shared
WHISPER = {
    f"{half}_{name}": size
    for half in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 24))
}
MODELS = {  # the class that is saved, and its config
    "bert": ("BertForPreTraining", SMALL | TEXT),
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 16, "n_layer": 1, "n_head": 2} | TEXT),
    "t5": (
        "T5ForConditionalGeneration",
        {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0} | TEXT,
    ),
    "vit": ("ViTForImageClassification", SMALL | {"image_size": 16, "patch_size": 8}),
    "resnet": ("ResNetForImageClassification", {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]}),
    "whisper": (
        "WhisperForConditionalGeneration",
        WHISPER | TEXT | {"d_model": 16, "num_mel_bins": 4, "max_source_positions": 8, "decoder_start_token_id": 1},
    ),
    "mixtral": (  # transformers stacks its experts as it loads them
        "MixtralForCausalLM",
        SMALL | {"num_key_value_heads": 2, "intermediate_size": 4096, "num_local_experts": 2, "vocab_size": 50},
    ),
}


@pytest.fixture(scope="module")
def hf(torch):
    import transformers

    return transformers


@pytest.fixture
def saved(hf, torch, tmp_path):
    """Saves a small random model, and returns its folder."""

    def save(name, dtype=None, **options):
        torch.manual_seed(0)
        model_class = getattr(hf, MODELS[name][0])
        model = model_class(model_class.config_class(**MODELS[name][1])).to(dtype)
        if model.can_generate():
            model.generation_config.update(max_length=7, repetition_penalty=1.5, begin_suppress_tokens=None)
        model.save_pretrained(tmp_path / name, **options)
        return tmp_path / name

    return save


@pytest.fixture
def compared(torch, home, tmp_path):
    """Loads a model both ways, checks that they agree and that ours is mapped, and returns ours."""

    def compare(model_class, source, drawn=(), **kwargs):
        torch.manual_seed(1)
        reference, their_report = model_class.from_pretrained(source, output_loading_info=True, **kwargs)
        torch.manual_seed(1)
        model, report = mmrt.torch.from_pretrained(model_class, source, output_loading_info=True, **kwargs)
        assert type(model) is type(reference) and report == their_report and not model.training
        assert model.config.to_dict() == reference.config.to_dict() and model.name_or_path == str(
            reference.name_or_path
        )
        assert len([*model.parameters()]) == len([*reference.parameters()])  # so the same ones are tied
        torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)
        with torch.no_grad():
            torch.testing.assert_close(answer(torch, model), answer(torch, reference))
        if model.can_generate():
            assert model.generation_config.to_dict() == reference.generation_config.to_dict()
            assert torch.equal(*(each.generate(input_for(torch, model)) for each in (model, reference)))
        spans = [span for place in (tmp_path, home) for span in mappings(place)]
        private = [name for name, w in model.named_parameters() if not any(w.data_ptr() in span for span in spans)]
        assert sorted(private) == sorted(drawn)
        return model

    return compare


def input_for(torch, model):
    shape = {"pixel_values": (1, 3, 16, 16), "input_features": (1, 4, 16)}.get(model.main_input_name)
    if shape is None:
        return torch.tensor([[5, 9, 3]])
    return torch.randn(shape, generator=torch.Generator().manual_seed(2)).to(model.dtype)


def answer(torch, model):
    decoder = {"decoder_input_ids": torch.tensor([[1, 4]])} if model.config.is_encoder_decoder else {}
    return model(input_for(torch, model), **decoder)[0]


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def take_weights(folder):
    weights = {name: array.copy() for name, array in mmrt.load(folder).items()}
    (folder / "model.safetensors").unlink()
    return weights


@pytest.mark.parametrize(
    ("name", "loader"),
    [
        ("bert", "AutoModel"),
        ("bert", "BertForNextSentencePrediction"),
        ("gpt2", "AutoModelForCausalLM"),
        ("t5", "AutoModelForSeq2SeqLM"),
        ("vit", "AutoModelForImageClassification"),
        ("resnet", "AutoModel"),
        ("whisper", "AutoModelForSpeechSeq2Seq"),
    ],
)
def test_it_gives_transformers_own_model_on_the_files_own_bytes(hf, saved, compared, home, name, loader):
    model = compared(getattr(hf, loader), saved(name))
    assert not copies_in(home) and (not model.can_generate() or model.generation_config.max_length == 7)


def test_old_keys_in_a_misaligned_file_and_a_missing_head(hf, saved, compared, home):
    weights = take_weights(folder := saved("bert"))
    old = {key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): w for key, w in weights.items()}
    write_safetensors(folder / "model.safetensors", old, misalign=1)
    head = ["classifier.weight", "classifier.bias"]
    model = compared(hf.AutoModelForSequenceClassification, folder, drawn=head, num_labels=5)
    assert model.classifier.out_features == 5 and copies_in(home) == ["tensors"]


def test_a_head_of_another_size_is_drawn_anew_and_never_shared(hf, saved, compared, home):
    head, options = ["classifier.weight", "classifier.bias"], {"num_labels": 20_000, "ignore_mismatched_sizes": True}
    compared(hf.AutoModelForImageClassification, saved("vit"), drawn=head, **options)
    assert not copies_in(home)


def test_a_pickle_with_tied_weights_and_generation_settings_in_an_old_config(hf, torch, saved, compared):
    state = hf.GPT2LMHeadModel.from_pretrained(folder := saved("gpt2")).state_dict()
    torch.save(state, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink(), (folder / "generation_config.json").unlink()
    edit_config(folder, max_length=5)
    assert compared(hf.AutoModelForCausalLM, folder, attn_implementation="eager").generation_config.max_length == 5
    model = compared(hf.AutoModelForCausalLM, folder, dtype=torch.float64)
    assert model.lm_head.weight is model.transformer.wte.weight


def test_a_hub_id_of_shards_in_a_cache_of_links(hf, saved, compared, tmp_path):
    folder = saved("gpt2", max_shard_size="20KB", variant="small")
    repository = tmp_path / "cache/models--someone--tiny"
    for part in (snapshot := f"snapshots/{'a' * 40}", "blobs", "refs"):
        (repository / part).mkdir(parents=True)
    (repository / "refs/main").write_text("a" * 40)
    for number, file in enumerate(sorted(folder.iterdir())):
        file.rename(repository / f"blobs/{number}")
        (repository / snapshot / file.name).symlink_to(f"../../blobs/{number}")
    options = {"cache_dir": tmp_path / "cache", "local_files_only": True}
    compared(hf.AutoModelForCausalLM, "someone/tiny", variant="small", **options)
    compared(hf.AutoModelForCausalLM, repository / snapshot, variant="small")


@pytest.mark.parametrize(
    ("name", "stored", "asked", "copies"),
    [
        ("gpt2", "bfloat16", "auto", 0),
        ("gpt2", "bfloat16", "float32", 1),
        ("t5", "float32", "float16", 1),  # which keeps some layers in float32
        ("mixtral", "float32", "auto", 1),
    ],
)
def test_weights_that_are_converted_are_copied_once_for_the_host(
    hf, torch, saved, compared, home, caplog, name, stored, asked, copies
):
    folder = saved(name, getattr(torch, stored))
    with caplog.at_level(logging.INFO, "mmrt"):
        for _ in range(2):
            compared(getattr(hf, MODELS[name][0]), folder, dtype=asked)
    assert copies_in(home) == ["derived"] * copies and caplog.text.count("made this host's copy") == copies
    assert (f"are torch.{stored}, and were converted" in caplog.text) == (asked != "auto")


def test_a_config_whose_float_type_is_not_the_files_is_warned_of(hf, torch, saved, compared, caplog):
    edit_config(folder := saved("gpt2", torch.float16), dtype="float32")
    assert compared(hf.AutoModel, folder).dtype == torch.float32
    assert "are torch.float16, and were converted for a model in torch.float32" in caplog.text


def test_a_package_serves_when_it_is_named_or_alone(hf, saved, compared, tmp_path):
    folder = saved("gpt2")
    mmrt.save(package := folder / "model.mmrt", {name: -w for name, w in mmrt.load(folder).items()})
    ours = compared(hf.AutoModel, folder).wte.weight
    for source in (package, mmrt.open(package)):
        assert mmrt.torch.from_pretrained(hf.AutoModel, source).wte.weight.equal(-ours)
    (folder / "model.safetensors").unlink()
    model = mmrt.torch.from_pretrained(hf.AutoModelForCausalLM, folder)
    assert model.lm_head.weight.equal(-ours) and model.generation_config.max_length == 7
    assert any(model.lm_head.weight.data_ptr() in span for span in mappings(package))


def test_a_model_that_brings_its_code_is_loaded_only_on_trust(hf, saved, compared, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    monkeypatch.setattr(hf.AutoModel, "register", lambda *_, **__: None)
    code = "from transformers import GPT2Model\nclass Own(GPT2Model):\n    pass\n"
    ((folder := saved("gpt2")) / "own.py").write_text(code)
    edit_config(folder, auto_map={"AutoModel": "own.Own"})
    assert type(compared(hf.AutoModel, folder)) is hf.GPT2Model
    assert type(compared(hf.AutoModel, folder, trust_remote_code=True)).__name__ == "Own"


def test_it_is_guarded_and_can_be_changed_and_saved(hf, torch, saved, tmp_path, monkeypatch):
    monkeypatch.setenv("MMRT_LEASE", "0")
    changed, model = (mmrt.torch.from_pretrained(hf.AutoModelForCausalLM, saved_at) for saved_at in [saved("gpt2")] * 2)
    changed.lm_head.weight.data.zero_()
    changed.save_pretrained(tmp_path / "changed")
    assert not answer(torch, hf.GPT2LMHeadModel.from_pretrained(tmp_path / "changed")).any()
    assert answer(torch, model).any()
    shutil.copyfile(tmp_path / "changed/model.safetensors", tmp_path / "gpt2/model.safetensors")
    with pytest.raises(errors.DataLossError, match="overwritten"):
        model.generate(input_for(torch, model))


def test_mistakes_are_named(hf, saved, model):
    folder = saved("resnet")
    with pytest.raises(errors.InvalidArgumentError, match="a class such as AutoModel"):
        mmrt.torch.from_pretrained(folder, hf.AutoModel)
    os.truncate(folder / "model.safetensors", 3000)
    with pytest.raises(errors.DataLossError, match="truncated"):
        mmrt.torch.from_pretrained(hf.AutoModel, folder)
    (folder / "model.safetensors").unlink()
    with pytest.raises(errors.NotFoundError, match="has no weights"):
        mmrt.torch.from_pretrained(hf.AutoModel, folder)
    shutil.copy(model, folder / "model.mmrt")
    with pytest.raises(errors.InvalidArgumentError, match="is a graph"):
        mmrt.torch.from_pretrained(hf.AutoModel, folder)
    edit_config(folder, transformers_weights="../model.safetensors")
    with pytest.raises(errors.InvalidArgumentError, match="outside its folder"):
        mmrt.torch.from_pretrained(hf.AutoModel, folder)
