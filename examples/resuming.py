"""Numbered checkpoints for the training examples, which resume on any number of ranks."""

import io
import warnings
import zipfile
from pathlib import Path

import torch.distributed.checkpoint as dcp

from isonorm.distributed import get_state, set_state

warnings.filterwarnings("ignore", "torch.distributed is disabled")


def save(model, optimizer, folder: Path, number: int) -> None:
    dcp.save(get_state(model, optimizer), checkpoint_id=folder / str(number))


def resume(model, optimizer, folder: Path) -> int:
    """Load the checkpoint with the highest number, and return that. Without any it is 0."""
    # The metadata is written last, so a checkpoint without it was never finished.
    finished = [path.parent for path in folder.glob("*/.metadata") if path.parent.name.isdecimal()]
    if not finished:
        return 0
    latest = max(finished, key=lambda path: int(path.name))
    verify(latest)
    state = get_state(model, optimizer)
    dcp.load(state, checkpoint_id=latest)
    set_state(model, optimizer, state)
    return int(latest.name)


def verify(checkpoint: Path) -> None:
    """torch stores each value as a zip archive, and never compares its checksums."""
    path = checkpoint / ".metadata"
    try:
        for stored in dcp.FileSystemReader(checkpoint).read_metadata().storage_data.values():
            with open(path := checkpoint / stored.relative_path, "rb") as file:
                file.seek(stored.offset)
                archive = zipfile.ZipFile(io.BytesIO(file.read(stored.length)))
            if archive.testzip() is not None:
                raise ValueError("a checksum differs")
    except Exception as error:
        raise SystemExit(
            f"{path} is damaged ({error}). Delete {checkpoint} to resume from the one before."
        ) from error
