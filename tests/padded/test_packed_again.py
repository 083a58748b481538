"""The tests of `exact` once more, with every batch packed."""

import pytest

from . import test_exact, test_opinfo, test_reruns, test_transformers
from .models import Call
from .packing import WAYS, packing

pytestmark = [test_exact.pytestmark, pytest.mark.slow]

# These never use `exact`, or start processes that the fixture does not reach.
_LEFT_OUT = ("rules_alone", "refused", "caught_by_check", "pretrained", "ranks")


@pytest.fixture(autouse=True, params=WAYS)
def _packed(request, monkeypatch):
    # A model's input is padded, so the sweep gives each operation a copy, which is packed.
    monkeypatch.setattr(test_opinfo, "Call", lambda f: Call(lambda x: f(x.clone())))
    with packing(request.param):
        yield


for _module in test_exact, test_reruns, test_transformers, test_opinfo:
    for _name, _test in vars(_module).items():
        if _name.startswith("test_") and not any(word in _name for word in _LEFT_OUT):
            globals()[f"{_module.__name__.rpartition('.')[2]}_{_name[5:]}"] = _test
