"""The `dcelib` command."""

from dcelib.cli.commands import main

__all__ = ["main"]
