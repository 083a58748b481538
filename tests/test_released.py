"""Modules and batches that were pickled with earlier releases name private paths, and load."""

import pickle
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import isonorm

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


SECOND = FOLDER.with_name("released-0.2")


def stored(file, **options):
    """Each object of format 2, with what it must give."""
    objects = torch.load(SECOND / f"{file}.pt", **options)
    records = torch.load(SECOND / "expected.pt")[file]
    assert objects.keys() == records.keys()
    return [(objects[name], records[name]) for name in records]


def test_layers_with_fused_options():
    for layer, record in stored("layers", weights_only=False):
        assert_close(layer(record["input"]), record["output"])


@pytest.mark.filterwarnings("ignore:.*runs sample by sample")
def test_exact_models_are_exact_and_can_be_saved_again_or_reverted():
    for model, record in stored("exact", weights_only=False):
        batch = isonorm.as_padded(record["input"], record["lengths"], dim=int(record["dim"]))
        for own in model, pickle.loads(pickle.dumps(model)):
            assert_close(own(batch).unpad(), record["samples"])
            assert not any("forward" in vars(module) for module in own.modules())
        assert type(model) is not type(isonorm.revert(pickle.loads(pickle.dumps(model))))


def test_batches_and_moments_load_with_weights_only():
    for value, record in stored("values"):
        if isinstance(value, isonorm.Moments):
            assert_close(value._asdict(), record)
        else:
            assert_close(
                dict(lengths=value.lengths, filled=value.filled(), samples=value.unpad()), record
            )
