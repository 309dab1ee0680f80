import pytest

import mmrt
from benchmarks.builder import Builder
from mmrt import errors
from tests.runtime.test_feeds import IDS, IMAGE, assert_clean_answers

FORMS = {
    "plain": lambda torch, x: x,
    "double": lambda torch, x: x.double(),
    "bfloat16": lambda torch, x: x.bfloat16(),
    "float8": lambda torch, x: x.to(torch.float8_e4m3fn),
    "channels last": lambda torch, x: x.to(memory_format=torch.channels_last),
    "needs gradients": lambda torch, x: x.requires_grad_() * 1,
    "parameter": lambda torch, x: torch.nn.Parameter(x.bfloat16().to(memory_format=torch.channels_last)),
    "lazily negated": lambda torch, x: torch.complex(x, -x).conj().imag,
}


@pytest.mark.parametrize("form", FORMS)
def test_a_torch_tensor_gives_the_clean_answer(torch, tmp_path, form):
    image = FORMS[form](torch, torch.tensor(IMAGE))
    assert_clean_answers(tmp_path, image, torch.tensor(IDS).long())


def test_a_torch_tensor_without_plain_data_is_refused(torch, tmp_path):
    g = Builder()
    g.Neg(g.input("x", None), name="y")
    session = mmrt.Session(g.save(tmp_path / "g.pb"))
    assert session.run("y", {"x": torch.tensor(2, dtype=torch.bfloat16)}) == -2
    for tensor in (torch.ones(2, device="meta"), torch.ones(2).to_sparse()):
        with pytest.raises(errors.InvalidArgumentError, match="the feed 'x' cannot be read"):
            session.run("y", {"x": tensor})
