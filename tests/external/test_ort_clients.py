"""Libraries that were written for ONNX Runtime give the same results on mmrt.ort, unmodified."""

import json
import textwrap

import numpy as np
import pytest

from tests.support import ROOT, python

VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
START = """
import json, sys

def refuse_the_network(event, arguments):
    assert event not in ("socket.connect", "socket.getaddrinfo"), "a client tried to download something"

sys.addaudithook(refuse_the_network)
if sys.argv[1] == "mmrt":
    import mmrt.ort
    mmrt.ort.install()
"""
END = """
assert ("onnxruntime.capi" in sys.modules) == (sys.argv[1] != "mmrt")
print(json.dumps(result))
"""


def on_both(code, *arguments):
    """Return the `result` that `code` leaves, on mmrt and on ONNX Runtime."""
    script = START + textwrap.dedent(code) + END
    runs = [python(script, runtime, *arguments, ORT_DISABLE_TELEMETRY="1") for runtime in ("mmrt", "onnxruntime")]
    return [json.loads(run.stdout.splitlines()[-1]) for run in runs]


def test_magika_tells_the_same_kinds_of_file():
    code = """
        from magika import Magika
        result = [[str(each.output.label), each.score] for each in Magika().identify_paths(sys.argv[2:])]
    """
    ours, theirs = on_both(code, ROOT / "setup.py", ROOT / "README.md", ROOT / "Makefile")
    assert ours == [[label, pytest.approx(score, abs=1e-4)] for label, score in theirs]
    assert [label for label, _ in ours] == ["python", "markdown", "makefile"]


def test_rapidocr_reads_the_same_text_in_the_same_places(tmp_path):
    from PIL import Image, ImageDraw, ImageFont

    image, lines = Image.new("RGB", (480, 160), "white"), ["Mapped once", "Shared by 50 workers"]
    ImageDraw.Draw(image).text((20, 20), "\n".join(lines), "black", ImageFont.load_default(40), spacing=24)
    image.save(tmp_path / "page.png")
    code = """
        import pathlib, rapidocr
        bundled = pathlib.Path(rapidocr.__file__).with_name("models")
        settings = {f"{part}.model_path": next(bundled.glob(f"*_{part.lower()}_*")) for part in ("Det", "Cls", "Rec")}
        page = rapidocr.RapidOCR(params=settings | {"Det.limit_side_len": 160})(sys.argv[2])
        result = page.txts, page.boxes.tolist(), page.scores
    """
    (texts, boxes, scores), theirs = on_both(code, tmp_path / "page.png")
    assert texts == theirs[0] == lines and boxes == theirs[1] and scores == pytest.approx(theirs[2], abs=1e-3)


def test_piper_speaks_the_same_sound():
    from huggingface_hub import hf_hub_download

    model, _ = (hf_hub_download(VOICE[0], VOICE[1] + ending) for ending in ("", ".json"))
    code = """
        from piper import PiperVoice, SynthesisConfig
        without_noise = SynthesisConfig(noise_scale=0, noise_w_scale=0)
        (sentence,) = PiperVoice.load(sys.argv[2]).synthesize("The model is ready.", without_noise)
        result = sentence.audio_float_array.tolist()
    """
    ours, theirs = map(np.array, on_both(code, model))
    assert ours.shape == theirs.shape and np.linalg.norm(ours - theirs) < 0.01 * np.linalg.norm(theirs)
