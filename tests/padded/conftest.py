import math

import pytest

from isonorm._padded.executors import blocks, costs

# Costs under which even the tiny batches of the tests take each of the executors.
WAYS = {
    "one block": costs.Costs(call=math.inf, move=0),
    "some blocks": costs.Costs(call=600, move=1),
    "the loop": costs.Costs(call=-math.inf, move=0),
}


@pytest.fixture(params=WAYS)
def way(request, monkeypatch):
    monkeypatch.setattr(costs, "CPU", WAYS[request.param])
    monkeypatch.setattr(blocks, "_DEFERRED", 0)
    return request.param
