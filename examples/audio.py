"""Read recordings, and turn them into log-mel features."""

import sys
from pathlib import Path

import scipy.signal
import soundfile
import torch

RATE = 16_000
SAMPLE_CLIPS = sorted((Path(__file__).parent / "speech").glob("*.flac"))
WINDOW, HOP, BANDS = 400, 160, 80


def load(path: Path) -> torch.Tensor:
    """A WAV or FLAC file of any rate and any number of channels, as mono at 16 kHz."""
    if not path.is_file():
        sys.exit(f"{path}: no such file.")
    try:
        samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
    except (soundfile.SoundFileError, TypeError) as error:
        sys.exit(f"{path}: cannot read it as WAV or FLAC ({error})")
    if len(samples) < 0.1 * rate:
        sys.exit(
            f"{path}: a clip must last 0.1 s or more, and this has {len(samples) / rate:.3f} s."
        )
    wave = torch.from_numpy(scipy.signal.resample_poly(samples.mean(axis=1), RATE, rate)).float()
    if not wave.isfinite().all():
        sys.exit(f"{path}: it holds NaN or infinite samples.")
    return wave


def log_mel(wave: torch.Tensor) -> torch.Tensor:
    """(bands, frames), with a frame every 10 ms."""
    spectrum = torch.stft(wave, WINDOW, HOP, window=torch.hann_window(WINDOW), return_complex=True)
    mels = 2595 * torch.log10(1 + torch.linspace(0, RATE / 2, WINDOW // 2 + 1) / 700)
    spacing = mels[-1] / (BANDS + 1)
    triangles = (1 - (mels / spacing - torch.arange(1, BANDS + 1)[:, None]).abs()).clamp_min(0)
    return (triangles @ spectrum.abs().square() + 1e-6).log()
