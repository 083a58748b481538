"""Layer, RMS and L2 norm."""

from .calls import checked_eps_mode, layer_norm, normalize, rms_norm

__all__ = ["checked_eps_mode", "layer_norm", "normalize", "rms_norm"]
