"""LSTM, GRU and plain RNN layers, which run on a packed sequence."""

from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence

from isonorm._core.devices import sent
from isonorm._internals.modes import TorchDispatchMode

from ..calls import Function, name_of
from ..context import current
from ..errors import refuse
from ..plans import Aligned, Description, Operand, PaddedBlock
from ..registry import rule

_Tensors: TypeAlias = list[Tensor]

LAYERS = torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu
_HOST = torch.device("cpu")
_EACH_STEP = 10**9  # what one more call costs: it repeats every step, so samples should share one

# ONNX's operator, the order in which it wants torch's gates, and its attributes.
_ONNX: dict[str, tuple[str, list[int], dict[str, Any]]] = {
    "lstm": ("LSTM", [0, 3, 1, 2], {}),
    "gru": ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    "rnn_tanh": ("RNN", [0], {}),
    "rnn_relu": ("RNN", [0], {"activations": ["Relu"]}),
}


@rule(*LAYERS)
def recurrent(input: Operand, hx: Any, weights: Any, *settings: int) -> Description:
    # The overload for a packed sequence has other arguments.
    if isinstance(weights, Operand) or not isinstance(weights[0], Operand) or len(settings) != 6:
        return None
    *options, batch_first = settings
    states, time = [hx] if isinstance(hx, Operand) else hx, int(batch_first)
    labels = ["rows", "time", None] if batch_first else ["time", "rows", None]
    if len(input.dims[time]) > 1:
        return None

    def padded(
        block: PaddedBlock, rnn: Function, x: Tensor, hx: Any, weights: Any, *_: object
    ) -> object:
        initial = [hx] if isinstance(hx, Tensor) else list(hx)
        valid = block.mask(input, x.device if current.trace is not None else _HOST)
        valid = valid.expand(*x.shape[:2], 1).transpose(0, time)
        run = _on_packed if current.trace is None else _layer_by_layer
        output, final = run(rnn, x.transpose(0, time), valid, initial, weights, *options)
        return output.transpose(0, time), *final

    return Aligned(
        [(input, labels), *[(h, [None, "rows", None]) for h in states]],
        results=[labels, *[[None, "rows", None]] * len(states)],
        along=["time"],
        fill=0,
        padded=padded,
        setup=_EACH_STEP,
        cannot_compile=lambda tensors: True,
    )


def _on_packed(
    rnn: Function, x: Tensor, valid: Tensor, initial: _Tensors, weights: _Tensors, *options: int
) -> tuple[Tensor, _Tensors]:
    # torch cannot pack an empty row, so it gets one step of zeros, whose result is dropped.
    lengths, steps = valid.sum(0).flatten(), x.shape[:2]
    # Only the positions' numbers are packed, on the host: torch's own packing waits for a GPU.
    numbers = torch.arange(steps.numel(), device=_HOST).view(steps)
    packed = pack_padded_sequence(numbers, lengths.clamp(min=1), enforce_sorted=False)
    tables: Any = packed.data, packed.sorted_indices, packed.unsorted_indices, lengths > 0
    rows, order, inverse, ran = (sent(table, x.device) for table in tables)
    ordered = [h.index_select(1, order) for h in initial]
    hx = ordered if len(ordered) > 1 else ordered[0]
    data = x.flatten(0, 1).index_select(0, rows)
    data, *states = rnn(data, packed.batch_sizes, hx, weights, *options)
    output = data.new_zeros(steps.numel(), data.shape[1]).index_copy(0, rows, data)
    return output.unflatten(0, steps), [
        torch.where(ran.view(1, -1, 1), h.index_select(1, inverse), h0.to(h.dtype))
        for h, h0 in zip(states, initial, strict=True)
    ]


def _layer_by_layer(
    rnn: Function, x: Tensor, valid: Tensor, initial: _Tensors, weights: _Tensors, *options: Any
) -> tuple[Tensor, _Tensors]:
    """Run the layers one at a time on the padded batch: no graph can hold a packed sequence."""
    has_biases, layers, dropout, train, bidirectional = options
    lengths = valid.sum(0, keepdim=True)
    steps = torch.arange(x.shape[0], device=x.device).view(-1, 1, 1)
    backwards = torch.where(valid, lengths - 1 - steps, steps)

    def at(values: Tensor, index: Tensor) -> Tensor:
        return values.gather(0, index.expand(-1, -1, values.shape[2]))

    # The exporter's loop needs the state to have the strides that a step gives it.
    initial = [h.clone(memory_format=torch.contiguous_format) for h in initial]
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
                output, cell = _onnx_layer(rnn, source, state, own, has_biases)
            else:
                hx = state if len(state) == 2 else state[0]
                with torch.inference_mode(), _ShapesOnly():
                    output, _, *cell = rnn(source, hx, own, has_biases, 1, 0.0, train, False, False)
            last = torch.where(lengths > 0, at(output, (lengths - 1).clamp(min=0)), state[0])
            finals.append([last, *cell])
            outputs.append(at(output, backwards) if i % directions else output)
        x = torch.where(valid, torch.cat(outputs, 2), 0)
        x = torch.dropout(x, dropout, train) if train and layer < layers - 1 else x
    return x, [torch.cat(states) for states in zip(*finals, strict=True)]


def empty_results(x: Tensor, hx: Tensor | _Tensors, *settings: Any) -> tuple[Tensor, ...]:
    """Tensors like a layer's results. torch's own meta function would specialize on the length."""
    states, is_bidirectional = [hx] if isinstance(hx, Tensor) else hx, settings[-2]
    output = x.new_empty(x.shape[0], x.shape[1], states[0].shape[2] * (1 + is_bidirectional))
    return output, *[h.new_empty(h.shape) for h in states]


class _ShapesOnly(TorchDispatchMode):
    """Gives the tracer above it a layer's shapes, so that it records torch's own operator."""

    def __torch_dispatch__(
        self, op: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        is_layer = op.overloadpacket.__name__ in _ONNX
        return empty_results(*args) if is_layer else op(*args, **kwargs or {})


def _holding_the_cell(x: Tensor, valid: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """One more feature, 1 in the padding, shuts an LSTM's input gate and opens its forget gate."""
    gates = [weight.new_full((weight.shape[0] // 4, 1), value) for value in (-1e4, 1e4, 0, 0)]
    return torch.cat([x, (~valid).to(x.dtype)], 2), torch.cat([weight, torch.cat(gates)], 1)


def _onnx_layer(
    rnn: Function, x: Tensor, state: _Tensors, weights: _Tensors, has_biases: bool
) -> tuple[Tensor, _Tensors]:
    """ONNX's own operator. The exporter's translation would specialize on the length."""
    if len(weights) != 2 + 2 * has_biases:
        refuse("ONNX has no LSTM with proj_size", "Project the output with a linear layer.")
    name, gates, settings = _ONNX[name_of(rnn)]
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
