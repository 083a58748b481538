"""Modules and batches that were pickled with the first release name private paths, and load."""

import pickle
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

FOLDER = Path(__file__).parent / "data" / "released"
EXPECTED = torch.load(FOLDER / "expected.pt")

each_format = pytest.mark.parametrize("suffix", ["pt", "pkl"])


def load(file, suffix):
    path = FOLDER / f"{file}.{suffix}"
    if suffix == "pt":
        return torch.load(path, weights_only=False)
    return pickle.loads(path.read_bytes())


@each_format
@pytest.mark.parametrize("file", ["modules", "converted"])
def test_modules_go_on_as_they_would_have(file, suffix):
    modules = load(file, suffix)
    assert modules.keys() == EXPECTED[file].keys()
    for name, record in EXPECTED[file].items():
        outputs = [modules[name].train(mode)(*record["inputs"]) for mode in (False, True, False)]
        assert_close({name: outputs}, {name: record["outputs"]})


@each_format
def test_batches_keep_their_padding(suffix):
    batches = load("padded", suffix)
    assert batches.keys() == EXPECTED["padded"].keys()
    for name, record in EXPECTED["padded"].items():
        batch = batches[name]
        found = dict(
            lengths=batch.lengths, mask=batch.mask, filled=batch.filled(), samples=batch.unpad()
        )
        if "shape" in record:
            reshaped = batch.reshape(record["shape"].tolist()).unpad()
            found.update(shape=record["shape"], reshaped=reshaped)
        assert_close(found, record, rtol=0, atol=0)
