"""`python -m isonorm`."""

import importlib.metadata
import sys
from unittest import mock

import pytest
import torch

import isonorm
from isonorm import __main__ as command
from isonorm._kernels.cpu import disk
from isonorm._ops import selfcheck

from .test_processes import finish, start

RUN = "import runpy; runpy.run_module('isonorm', run_name='__main__')"
MODEL = """
import torch, isonorm
from torch import nn
net = nn.Sequential(nn.Conv2d(3, 24, 3), nn.BatchNorm2d(24), nn.GroupNorm(3, 24), nn.RMSNorm(70))
net = isonorm.convert(net.append(nn.LayerNorm(70)).append(nn.LogSoftmax(1)))
for layout in torch.contiguous_format, torch.channels_last:
    net(torch.randn(5, 3, 40, 72).to(memory_format=layout)).square().sum().backward()
    isonorm.GroupNorm(2, 6)(torch.randn(2, 6, 900), lengths=[900, 4]).sum().backward()
"""


def run(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", ["isonorm", *arguments])
    return command.main(), capsys.readouterr().out


def test_the_version_is_that_of_the_installed_package():
    assert isonorm.__version__ == importlib.metadata.version("isonorm")


def test_the_report(monkeypatch, capsys):
    status, report = run(monkeypatch, capsys)
    assert (status, report.count("passed")) == (0, 3 * len(list(command._devices())))
    for fact in isonorm.__version__, torch.__version__, disk.writable_folder(), "backend cpu":
        assert str(fact) in report


def test_wrong_kernels_fail_the_self_test(monkeypatch, capsys):
    right = selfcheck._on_kernels
    monkeypatch.setattr(selfcheck, "_on_kernels", lambda *call: [t + 0.01 for t in right(*call)])
    status, report = run(monkeypatch, capsys)
    assert status == 1
    assert "FAILED, its row kernels for torch.float32 differed from the reference" in report


def test_a_device_without_kernels_is_tested_on_the_fallback(monkeypatch, capsys):
    monkeypatch.setattr(command, "_devices", lambda: [(torch.device("mps", 0), "mps")])
    on_cpu = mock.Mock(
        side_effect=lambda f, _, *rest: selfcheck.difference(f, torch.device("cpu"), *rest)
    )
    monkeypatch.setattr(command, "difference", on_cpu)
    status, report = run(monkeypatch, capsys)
    assert (status, on_cpu.call_args.args[3]) == (0, "fallback")
    assert "backend fallback: plain torch serves mps, because the input is on mps:0" in report


def test_warming_needs_a_cache(monkeypatch, capsys, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setattr(disk, "_folders", lambda: [tmp_path / "file" / "cache"])
    with pytest.raises(SystemExit, match="NUMBA_CACHE_DIR"):
        run(monkeypatch, capsys, "--warm")


@pytest.mark.slow
def test_a_model_compiles_nothing_after_warming(tmp_path):
    assert "data saved" in finish(start(RUN, "--warm", NUMBA_CACHE_DIR=tmp_path))
    output = finish(start(MODEL, NUMBA_CACHE_DIR=tmp_path))
    assert "data loaded" in output
    assert "data saved" not in output
