"""LSTM, GRU and plain RNN layers, which run on a packed sequence."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from ..context import for_graph
from ..errors import Refusal
from ..padding import is_ordinary, is_padded
from ..registry import Function, name_of, rule
from ..tensor import (
    dims_of,
    like,
    mask_of,
    padding_of,
    plain,
    require_plain,
    wrap,
    wrap_view,
    zero_padding,
)

# The operator, the order in which it wants torch's gates, and its attributes.
_ONNX: dict[str, tuple[str, list[int], dict[str, Any]]] = {
    "lstm": ("LSTM", [0, 3, 1, 2], {}),
    "gru": ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    "rnn_tanh": ("RNN", [0], {}),
    "rnn_relu": ("RNN", [0], {"activations": ["Relu"]}),
}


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
        initial = [zero_padding(wrap_view(h, state_dims)) for h in initial]

    if table is None:  # as across the frequency bands of each frame
        output, *states = function(
            zero_padding(input), initial[0] if single else initial, weights, *settings
        )
        return like(input, output), *[wrap(h, state_dims) for h in states]

    if for_graph():
        output, states = _unpacked(function, input, initial, weights, options, time)
        return like(input, output), *[wrap(h, state_dims) for h in states]
    if is_padded(dims[rows]):
        lengths = mask_of(input).sum(time).flatten().cpu()
    else:
        lengths = (
            padding.spread(table, time, torch.device("cpu")).flatten().expand(input.shape[rows])
        )
    # torch cannot pack an empty row, so it gets one step of zeros, whose result is dropped.
    packed = pack_padded_sequence(
        zero_padding(input), lengths.clamp(min=1), batch_first, enforce_sorted=False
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


def _unpacked(
    function: Function, input: Tensor, initial: list[Tensor], weights: Any, options: Any, time: int
) -> tuple[Tensor, list[Tensor]]:
    """Run the layers one at a time on the padded batch: no graph can hold a packed sequence."""
    has_biases, layers, dropout, train, bidirectional = options
    x = plain(zero_padding(input)).transpose(0, time)
    valid = mask_of(input).transpose(0, time).expand(x.shape[0], x.shape[1], 1)
    lengths = valid.sum(0, keepdim=True)
    steps = torch.arange(x.shape[0], device=x.device).view(-1, 1, 1)
    backwards = torch.where(valid, lengths - 1 - steps, steps)

    def at(values: Tensor, index: Tensor) -> Tensor:
        return values.gather(0, index.expand(-1, -1, values.shape[2]))

    directions, finals = 1 + bidirectional, []
    count = len(weights) // (layers * directions)
    for layer in range(layers):
        outputs = []
        for i in range(layer * directions, (layer + 1) * directions):
            own, state = list(weights[i * count : (i + 1) * count]), [h[i : i + 1] for h in initial]
            source = at(x, backwards) if i % directions else x
            if len(state) == 2:
                source, own[0] = _holding_the_cell(source, valid, own[0])
            if torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export():
                output, cell = _onnx_layer(function, source, state, own, has_biases)
            else:
                hx = state if len(state) == 2 else state[0]
                output, _, *cell = function(
                    source, hx, own, has_biases, 1, 0.0, train, False, False
                )
            last = torch.where(lengths > 0, at(output, (lengths - 1).clamp(min=0)), state[0])
            finals.append([last, *cell])
            outputs.append(at(output, backwards) if i % directions else output)
        x = torch.where(valid, torch.cat(outputs, 2), 0)
        x = torch.dropout(x, dropout, train) if train and layer < layers - 1 else x
    return x.transpose(0, time), [torch.cat(states) for states in zip(*finals, strict=True)]


def _holding_the_cell(x: Tensor, valid: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """One more feature, 1 in the padding, shuts an LSTM's input gate and opens its forget gate."""
    gates = [weight.new_full((weight.shape[0] // 4, 1), value) for value in (-1e4, 1e4, 0, 0)]
    return torch.cat([x, (~valid).to(x.dtype)], 2), torch.cat([weight, torch.cat(gates)], 1)


def _onnx_layer(
    function: Function, x: Tensor, state: list[Tensor], weights: list[Tensor], has_biases: bool
) -> tuple[Tensor, list[Tensor]]:
    """ONNX's own operator. The exporter's translation would fix the example's length."""
    if len(weights) != 2 + 2 * has_biases:
        raise Refusal("ONNX has no LSTM with proj_size", "Project the output with a linear layer.")
    name, gates, settings = _ONNX[name_of(function)]
    w, r, *b = [torch.cat([t.chunk(len(gates))[gate] for gate in gates])[None] for t in weights]
    hidden = state[0].shape[2]
    output, *finals = torch.onnx.ops.symbolic_multi_out(
        name,
        [x, w, r, torch.cat(b, 1) if b else None, None, *state],
        {"hidden_size": hidden, **settings},
        dtypes=[x.dtype] * (1 + len(state)),
        shapes=[(x.shape[0], 1, x.shape[1], hidden), *[h.shape for h in state]],
    )
    return output[:, 0], finals[1:]
