"""Forward only, in float32, against ONNX Runtime's CPU kernels."""

import os
from collections.abc import Iterator

import numpy
import torch
from onnx import TensorProto, helper, numpy_helper

from .harness import OURS, Case
from .problems import CHANNEL_FAMILIES, Problem, usual

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

onnxruntime.disable_telemetry_events()

# Both libraries' threads spin for a while after a call, and would take the other's cores.
PAUSE = 0.06

# family: (the operator, the number of its parameters)
OPERATORS = {
    "batch": ("BatchNormalization", 4),
    "instance": ("InstanceNormalization", 2),
    "group": ("GroupNormalization", 2),
    "layer": ("LayerNormalization", 2),
    "rms": ("RMSNormalization", 1),
    "l2": ("LpNormalization", 0),
    "softmax": ("Softmax", 0),
    "log_softmax": ("LogSoftmax", 0),
}


def session_for(problem: Problem) -> onnxruntime.InferenceSession:
    operator, count = OPERATORS[problem.family]
    attributes = {"num_groups": problem.groups} if problem.family == "group" else {}
    parameters = [
        numpy_helper.from_array(torch.rand(problem.shape[1]).numpy(), f"p{i}") for i in range(count)
    ]
    node = helper.make_node(operator, ["x", *(p.name for p in parameters)], ["y"], **attributes)
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, problem.shape) for name in "xy")
    graph = helper.make_graph([node], operator, [x], [y], parameters)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=11)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )


def build(problem: Problem) -> Case:
    x, ours, session = problem.noise(), problem.ours().call, session_for(problem)
    if isinstance(ours, torch.nn.Module):
        ours.eval()
    binding, feed = session.io_binding(), {"x": x.numpy()}
    binding.bind_cpu_input("x", feed["x"])

    def into_a_new_tensor():
        y = torch.empty_like(x)
        binding.bind_output("y", "cpu", 0, numpy.float32, problem.shape, y.data_ptr())
        session.run_with_iobinding(binding)

    contestants = {
        OURS: torch.no_grad()(lambda: ours(x)),
        "ONNX Runtime, into a new tensor": into_a_new_tensor,
        "ONNX Runtime, into its arena": lambda: session.run(None, feed),
    }
    return Case(problem.family, problem.label, contestants)


def cases(all_rivals: bool) -> Iterator[Case]:
    """Only the layouts that its operators are written for: channels first, and contiguous rows."""
    for problem in usual(dtypes=[torch.float32]):
        is_channel = problem.family in CHANNEL_FAMILIES
        if problem.layout == "first" if is_channel else len(problem.shape) == 2:
            yield build(problem)
