"""The public names and signatures. They are kept forever, so lines here are only ever added."""

import inspect

import pytest
import torch
from torch import nn

import isonorm
from isonorm import compat, distributed, functional

STEPS = "residual=None, return_residual=False, scale=None, shift=None, gate=None"
FUSED, ROW_OPTIONS = f"{STEPS}, activation=None", "dim=None, weight_offset=0.0"
CHANNEL = {"forward": f"(input, mask=None, *, lengths=None, {STEPS}, offsets=None)"}
PER_SAMPLE = {
    "forward": f"(input, mask=None, *, lengths=None, {STEPS}, offsets=None, moments=None)"
}
SOFTMAX = {"forward": "(input, mask=None, *, offsets=None)"}
FUSED_ROW = {"forward": f"(input, mask=None, *, {STEPS})"}
RMS_ROW = {"forward": f"(input=None, mask=None, *, {STEPS}, x=None)"}
ROW = {"forward": "(input, mask=None)"}
HEAD = {
    "forward": "(input, target)",
    "topk": "(input, k)",
    "full_state_dict": "()",
    "reset_parameters": "()",
}
BATCH_NORM = (
    "input, running_mean, running_var, weight=None, bias=None, training=False, momentum=0.1, "
    "eps=1e-05, *, mask=None, lengths=None"
)
GROUP_NORM = "input, num_groups, weight=None, bias=None, eps=1e-05, *, mask=None, lengths=None"
LOSS = "input, target, *, weight=None, ignore_index=-100, reduction='mean'"
SHARD = "class_offset=None, process_group=None"

# A function has its signature. A class has its base, its constructor's signature or the options
# that it adds to that of the base, and its members.
API = {
    isonorm: {
        "BatchNorm1d": (nn.BatchNorm1d, ["activation=None"], CHANNEL),
        "BatchNorm2d": (nn.BatchNorm2d, ["activation=None"], CHANNEL),
        "BatchNorm3d": (nn.BatchNorm3d, ["activation=None"], CHANNEL),
        "SyncBatchNorm": (
            nn.modules.batchnorm._BatchNorm,
            "(num_features, eps=1e-05, momentum=0.1, affine=True, track_running_stats=True, "
            "process_group=None, device=None, dtype=None, *, bias=True, activation=None)",
            CHANNEL,
        ),
        "InstanceNorm1d": (nn.InstanceNorm1d, ["activation=None"], PER_SAMPLE),
        "InstanceNorm2d": (nn.InstanceNorm2d, ["activation=None"], PER_SAMPLE),
        "InstanceNorm3d": (nn.InstanceNorm3d, ["activation=None"], PER_SAMPLE),
        "GroupNorm": (nn.GroupNorm, ["activation=None"], PER_SAMPLE),
        "CausalGroupNorm": (
            nn.Module,
            "(num_groups, num_channels, eps=1e-05, affine=True, device=None, dtype=None, *, "
            "activation=None)",
            {
                "forward": f"(input, mask=None, *, lengths=None, offsets=None, past=None, {STEPS})",
                "reset_parameters": "()",
            },
        ),
        "LayerNorm": (nn.LayerNorm, ["activation=None", ROW_OPTIONS], FUSED_ROW),
        "RMSNorm": (nn.RMSNorm, ["activation=None", ROW_OPTIONS], RMS_ROW),
        "Softmax": (nn.Softmax, None, SOFTMAX),
        "LogSoftmax": (nn.LogSoftmax, None, SOFTMAX),
        "L2Norm": (nn.Module, "(p=2.0, dim=1, eps=1e-12, *, eps_mode='clamp')", ROW),
        "Moments": "(count, mean, var)",
        "convert": "(module, *, sync=False, process_group=None)",
        "revert": "(module)",
        "survey": "(module, *, sync=False)",
        "register_conversion": "(cls)",
        "lengths_to_mask": "(lengths, max_length)",
        "use_backend": "(name)",
        "pad": "(samples, dim=0)",
        "as_padded": "(tensor, lengths=None, *, dim, batch_dim=0, mask=None)",
        "exact": "(model, *, mask=None, lengths=None, dim=None, strict=False)",
        "exportable": "(model, *, dim)",
        "PaddedTensor": (
            torch.Tensor,
            None,
            {
                "lengths": "property",
                "mask": "property",
                "unpad": "()",
                "filled": "(value=0.0)",
                "packed": "()",
            },
        ),
        "register_rule": "(function)",
        "check": "(model, samples, dim=0, *, run=None, rtol=None)",
        "PaddingError": (RuntimeError, None, {}),
        **dict.fromkeys(["compat", "distributed", "functional"], "module"),
    },
    functional: {
        "batch_norm": f"({BATCH_NORM}, {FUSED}, offsets=None)",
        "instance_norm": "(input, running_mean=None, running_var=None, weight=None, bias=None, "
        f"use_input_stats=True, momentum=0.1, eps=1e-05, *, mask=None, lengths=None, {FUSED}, "
        "offsets=None, moments=None)",
        "group_norm": f"({GROUP_NORM}, {FUSED}, offsets=None, moments=None)",
        "causal_group_norm": f"({GROUP_NORM}, offsets=None, past=None, {FUSED})",
        "moments": "(input, num_groups=None, *, per_sample=True, mask=None, lengths=None, "
        "offsets=None)",
        "layer_norm": "(input, normalized_shape, weight=None, bias=None, eps=1e-05, *, mask=None, "
        f"{FUSED}, {ROW_OPTIONS})",
        "rms_norm": "(input, normalized_shape, weight=None, eps=None, *, mask=None, "
        f"{FUSED}, {ROW_OPTIONS})",
        "normalize": "(input, p=2.0, dim=1, eps=1e-12, *, mask=None, eps_mode='clamp')",
        "softmax": "(input, dim=None, *, dtype=None, mask=None, offsets=None)",
        "log_softmax": "(input, dim=None, *, dtype=None, mask=None, offsets=None)",
    },
    distributed: {
        "all_cat": "(input, dim=0, process_group=None)",
        "all_sum": "(input, process_group=None)",
        "sync_batch_norm": f"({BATCH_NORM}, process_group=None, {FUSED}, offsets=None)",
        "sync_group_norm": f"({GROUP_NORM}, process_group=None, {FUSED}, offsets=None)",
        "sync_layer_norm": "(input, normalized_shape, weight=None, bias=None, eps=1e-05, *, "
        f"mask=None, {FUSED}, weight_offset=0.0, process_group=None)",
        "sync_rms_norm": "(input, normalized_shape, weight=None, eps=None, *, mask=None, "
        f"{FUSED}, weight_offset=0.0, process_group=None)",
        "sharded_entropy": "(input, dim=1, *, mask=None, process_group=None)",
        "sync_moments": "(moments, process_group=None)",
        "class_range": "(num_classes, process_group=None)",
        "sharded_log_softmax": "(input, dim=1, *, mask=None, process_group=None)",
        "sharded_nll_loss": f"({LOSS}, {SHARD})",
        "sharded_cross_entropy": f"({LOSS}, label_smoothing=0.0, {SHARD})",
        "sharded_topk": f"(input, k, dim=1, *, {SHARD})",
        "sharded_accuracy": f"(input, target, topk=(1,), *, ignore_index=-100, {SHARD})",
        "ShardedLinearHead": (
            nn.Module,
            "(in_features, num_classes, *, bias=True, **common)",
            HEAD | {"embed": "(ids)"},
        ),
        "ShardedMarginHead": (
            nn.Module,
            "(in_features, num_classes, *, scale=64.0, angular_margin=0.5, cosine_margin=0.0, "
            "**common)",
            HEAD,
        ),
        "exclude_from_ddp": "(model, process_group=None)",
        "clip_grad_norm_": "(model, max_norm, norm_type=2.0, process_group=None)",
        "get_state": "(model, optimizer, process_group=None)",
        "set_state": "(model, optimizer, state, process_group=None)",
    },
    compat: {
        "MaskedBatchNorm1d": (
            nn.BatchNorm1d,
            ["activation=None"],
            {"forward": "(inp, mask=None)", "distributed_sync": "False"},
        ),
        "all_cat": "(inputs, dim=0, rank=0, world_size=1)",
        "all_sum": "(inputs)",
        "all_log_softmax": "(logits, epsilon=1e-08)",
        "all_nll_loss": "(inputs, correct_mask)",
        "shard_target_and_mask": "(target, output_features, rank=0)",
        "shard_correct_mask": "(target, inputs, rank=0)",
        "shard_correct_predictions": "(target, logits, world_size=1)",
        "shard_topk_correct_predictions": "(target, logits, k, world_size=1)",
        "instance_norm": "(input, scale, bias, *, epsilon=1e-05, order='NCHW')",
        "instance_norm_gradient": "(input, scale, bias, output_grad, mean=None, inv_stdev=None, "
        "*, epsilon=1e-05, order='NCHW')",
        "normalize": "(x, eps=1e-05, axis=1)",
    },
}


def described(value):
    """A function by its signature, without annotations or `self`, and the rest by what it is."""
    if isinstance(value, property) or inspect.ismodule(value):
        return type(value).__name__
    if not callable(value):
        return repr(value)
    parameters = inspect.signature(value).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(bare))


@pytest.mark.parametrize("module", API, ids=lambda module: module.__name__)
def test_names(module):
    assert sorted(module.__all__) == sorted(API[module])


@pytest.mark.parametrize(
    ("module", "name"),
    [pytest.param(m, name, id=f"{m.__name__}.{name}") for m in API for name in API[m]],
)
def test_signatures(module, name):
    value, wanted = getattr(module, name), API[module][name]
    if isinstance(wanted, str):
        assert described(value) == wanted
        return
    base, constructor, members = wanted
    assert issubclass(value, base)
    if isinstance(constructor, list):
        inherited = described(base.__init__)[:-1]
        constructor = ", ".join([inherited, *["*"] * ("*" not in inherited), *constructor]) + ")"
    assert described(value.__init__) == (constructor or described(base.__init__))
    added = {member for member in dir(value) if member[0] != "_" and not hasattr(base, member)}
    added -= {"eps", "qconfig"}  # attributes of torch's instances, which a batch norm guards
    assert {m: described(getattr(value, m)) for m in added | members.keys()} == members


@pytest.mark.parametrize("kind", [distributed.ShardedLinearHead, distributed.ShardedMarginHead])
def test_what_the_heads_have_in_common(kind):
    assert described(kind.__base__.__init__).partition("*, ")[2] == (
        "batch='split', sample_rate=1.0, label_smoothing=0.0, ignore_index=-100, "
        "reduction='mean', device=None, dtype=None, process_group=None)"
    )
    head = kind(4, 9)
    assert (head.classes, type(head.weight), head.weight.shape) == (range(9), nn.Parameter, (9, 4))


def test_the_methods_of_moments():
    assert described(isonorm.Moments.merge) == "(other)"
    assert described(isonorm.Moments.denormalize) == (
        "(y, eps=1e-05, *, mask=None, lengths=None, offsets=None)"
    )


def test_the_report_of_check():
    report = isonorm.check(nn.ReLU(), [torch.ones(2), torch.ones(3)])
    assert (report.ok, report.max_error, report.first_leak) == (True, 0.0, None)
