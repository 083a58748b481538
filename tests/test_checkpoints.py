"""Checkpoints of the first release still load, give the same values, and are what is saved now."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.testing import assert_close

import isonorm
from isonorm.distributed import get_state, set_state

from .support.checkpoints import FOLDER, Run, modules, outputs, stored_modules

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
RECORDS = stored_modules()


def test_every_module_has_a_stored_state():
    spaces = isonorm, isonorm.distributed, isonorm.compat
    public = [getattr(space, name) for space in spaces for name in space.__all__]
    classes = [kind for kind in public if isinstance(kind, type) and issubclass(kind, nn.Module)]
    assert RECORDS.keys() == {kind.__name__ for kind in classes}


@pytest.mark.parametrize("name", RECORDS)
def test_state_dicts(name):
    (module, _), record = modules()[name], RECORDS[name]
    module.load_state_dict(record["state"])
    assert_close(module.state_dict(), record["state"], rtol=0, atol=0)
    assert_close(outputs(module, record["inputs"]), record["outputs"])


def test_a_run_that_two_ranks_saved_goes_on_in_one_process():
    run = Run()
    state = get_state(run.model, run.optimizer)
    dcp.load(state, checkpoint_id=FOLDER / "format-1")
    set_state(run.model, run.optimizer, state)
    continued = torch.load(FOLDER / "format-1-continued.pt")
    assert_close(run.train(range(3, 6)), continued, rtol=1e-9, atol=1e-9)


def test_a_run_is_still_saved_in_format_1(tmp_path):
    def contents(folder):
        entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
        return {key: getattr(entry, "size", None) for key, entry in entries.items()}

    run = Run()
    run.train(range(1))
    dcp.save(state := get_state(run.model, run.optimizer), checkpoint_id=tmp_path)
    assert state["format"] == 1
    assert contents(tmp_path) == contents(FOLDER / "format-1")
