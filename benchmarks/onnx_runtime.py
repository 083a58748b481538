"""Inference in float32, against ONNX Runtime's CPU kernels."""

import os
from collections.abc import Iterator

import numpy
import torch
from onnx import TensorProto, helper, numpy_helper

from .harness import OURS, Case
from .problems import Problem, of_models

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

onnxruntime.disable_telemetry_events()

# Both libraries' threads spin for a while after a call, and would take the other's cores.
PAUSE = 0.06

# family: (the operator, the number of its parameters)
OPERATORS = {
    "BatchNorm": ("BatchNormalization", 4),
    "GroupNorm": ("GroupNormalization", 2),
    "LayerNorm": ("LayerNormalization", 2),
    "RMSNorm": ("RMSNormalization", 1),
    "Softmax": ("Softmax", 0),
    "LogSoftmax": ("LogSoftmax", 0),
}


def session_for(problem: Problem) -> onnxruntime.InferenceSession:
    operator, count = OPERATORS[problem.family]
    attributes = {"num_groups": problem.arguments[0]} if problem.family == "GroupNorm" else {}
    parameters = [
        numpy_helper.from_array(torch.rand(problem.arguments[-1]).numpy(), f"p{i}")
        for i in range(count)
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
    x, ours, session = problem.noise(), problem.build().eval(), session_for(problem)
    binding, feed = session.io_binding(), {"x": x.numpy()}
    binding.bind_cpu_input("x", feed["x"])

    def into_a_new_tensor():
        y = torch.empty_like(x)
        binding.bind_output("y", "cpu", 0, numpy.float32, problem.shape, y.data_ptr())
        session.run_with_iobinding(binding)

    contestants = {
        OURS: lambda: ours(x),
        "ONNX Runtime, into a new tensor": into_a_new_tensor,
        "ONNX Runtime, into its arena": lambda: session.run(None, feed),
    }
    return Case((problem.family,), f"{problem.family} {problem.label}", contestants, False)


def cases(all_rivals: bool) -> Iterator[Case]:
    """Only the layouts that its operators are written for: channels first, and contiguous rows."""
    return map(build, of_models(lambda problem: not problem.layout))
