"""Gymnasium spaces as specs and back, and the conversion of their values."""

from marlspec.adapters.spaces.codec import Codec, Misfit
from marlspec.adapters.spaces.from_space import codec_for, spec_from_space
from marlspec.adapters.spaces.to_space import space_from_spec

__all__ = ["Codec", "Misfit", "codec_for", "space_from_spec", "spec_from_space"]
