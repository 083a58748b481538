"""The example that embeds a text file."""

import importlib
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def embed(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("embed")


@pytest.mark.parametrize("text", ["één\ntwo\n", "\ufefféén\r\n\r\ntwo", "één \rtwo\r"])
def test_a_file_as_editors_save_it(embed, text, tmp_path):
    (tmp_path / "a.txt").write_bytes(text.encode())
    assert embed.read_lines(tmp_path / "a.txt") == ["één", "two"]


@pytest.mark.parametrize(
    ("data", "message"),
    [("one".encode("utf-16"), "not UTF-8"), (b" \n", "no text"), (None, "No such file")],
)
def test_a_file_that_cannot_be_read(embed, data, message, tmp_path):
    if data is not None:
        (tmp_path / "a.txt").write_bytes(data)
    with pytest.raises(SystemExit, match=message):
        embed.read_lines(tmp_path / "a.txt")


@pytest.mark.slow
def test_the_pretrained_model_gives_the_stock_vectors(embed, tmp_path, monkeypatch, capsys):
    lines = [*embed.read_lines(ROOT / "README.md")[:40], "The cat sleeps on the sofa."]
    (tmp_path / "a.txt").write_text("\n".join(lines), encoding="utf-8")
    options = ["--compare", "--query", "A kitten is napping.", "--output", tmp_path / "a.npy"]
    monkeypatch.setattr(sys, "argv", ["embed.py", *map(str, [tmp_path / "a.txt", *options])])
    embed.main()
    _, _, stock, nearest, *_ = capsys.readouterr().out.splitlines()
    assert float(stock.split()[-1]) < 1e-5
    assert nearest.endswith(lines[-1])
    assert np.load(tmp_path / "a.npy").shape == (41, 384)
