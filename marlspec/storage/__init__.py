"""Specs and data in files, and the differences between specs."""

from marlspec.storage.compare import diff

__all__ = ["diff"]
