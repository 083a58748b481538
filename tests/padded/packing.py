"""Costs under which even the tiny batches of the tests are packed, in each of the ways."""

import contextlib
import math
from unittest import mock

from isonorm._padded.exact.packing import costs

WAYS = {
    "joined": costs.Costs(start=0, turn=0, move=0, large=math.inf),
    "apart": costs.Costs(start=0, turn=0, move=0, large=0),
    "no loops": costs.Costs(start=0, turn=math.inf, move=0, large=math.inf),
}
NEVER = costs.CPU._replace(start=math.inf)


@contextlib.contextmanager
def packing(way):
    with mock.patch.object(costs, "CPU", WAYS.get(way, NEVER)):
        yield
