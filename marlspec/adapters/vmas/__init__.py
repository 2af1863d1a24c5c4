"""VMAS, the batched simulator in torch. Only `from_vmas` imports it."""

from marlspec.adapters.vmas.build import from_vmas

__all__ = ["from_vmas"]
