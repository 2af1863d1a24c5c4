"""The `marlspec` command."""

from marlspec.cli.app import main

__all__ = ["main"]
