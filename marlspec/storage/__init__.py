"""Specs and data in files, and the differences between specs."""

from marlspec.storage.compare import diff
from marlspec.storage.saves import load, save
from marlspec.storage.spec_file import from_json, read_spec, to_json

__all__ = ["diff", "from_json", "load", "read_spec", "save", "to_json"]
