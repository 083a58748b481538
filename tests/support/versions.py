"""Skip what an older torch cannot do, with or without isonorm."""

import pytest
import torch


def needs_torch(version, reason):
    """`reason` says what goes wrong before that version."""
    return pytest.mark.skipif(torch.__version__ < version, reason=f"before {version}, {reason}")
