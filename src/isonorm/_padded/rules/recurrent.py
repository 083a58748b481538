"""LSTM, GRU and plain RNN layers, which run on a packed sequence."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from ..padding import is_ordinary, is_padded
from ..registry import Function, rule
from ..tensor import dims_of, like, mask_of, padding_of, require_plain, sealed, wrap, wrap_view


@rule(torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
def recurrent(function: Function, input: Tensor, hx: Any, weights: Any, *settings: Any) -> Any:
    require_plain(*weights)
    padding, dims = padding_of(input), dims_of(input)
    padding.require_ordinary(2)
    *options, batch_first = settings
    time, rows = (1, 0) if batch_first else (0, 1)
    table = None if is_ordinary(dims[time]) else padding.lengths_along(time).unsqueeze(1)
    single = isinstance(hx, Tensor)
    initial = [hx] if single else list(hx)
    state_dims = [(), dims[rows], ()]
    if is_padded(dims[rows]):
        initial = [sealed(wrap_view(h, state_dims)) for h in initial]

    if table is None:  # as across the frequency bands of each frame
        output, *states = function(
            sealed(input), initial[0] if single else initial, weights, *settings
        )
        return like(input, output), *[wrap(h, state_dims) for h in states]

    if is_padded(dims[rows]):
        lengths = mask_of(input).sum(time).flatten().cpu()
    else:
        lengths = (
            padding.spread(table, time, torch.device("cpu")).flatten().expand(input.shape[rows])
        )
    # torch cannot pack an empty row, so it gets one step of zeros, whose result is dropped.
    packed = pack_padded_sequence(
        sealed(input), lengths.clamp(min=1), batch_first, enforce_sorted=False
    )
    ordered = [h.index_select(1, packed.sorted_indices) for h in initial]
    data, *states = function(
        packed.data, packed.batch_sizes, ordered[0] if single else ordered, weights, *options
    )
    output, _ = pad_packed_sequence(
        packed._replace(data=data), batch_first, total_length=input.shape[time]
    )
    ran = (lengths > 0).to(input.device).view(1, -1, 1)
    states = [
        torch.where(ran, h.index_select(1, packed.unsorted_indices), h0.to(h.dtype))
        for h, h0 in zip(states, initial, strict=True)
    ]
    return like(input, output), *[wrap(h, state_dims) for h in states]
