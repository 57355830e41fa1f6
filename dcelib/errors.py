"""Errors and diagnostics. Both list the settings that bear on them, and each interface words those."""

from dataclasses import dataclass
from typing import Any, Literal, Self

__all__ = ["Diagnostic", "InputError", "MissingValueError", "Severity"]

type Severity = Literal["error", "warning", "info"]
SEVERITIES = ("error", "warning", "info")  # the most severe first


@dataclass(frozen=True)
class Diagnostic(str):
    """A coded finding about a run. It is also its message, so it prints and searches as text.

    Parameters
    ----------
    code
        A stable snake_case identifier, by which results can be filtered.
    message
        The cause and the remedy. It is shared with the result, so it holds no path.
    settings
        The names of the settings that bear on it.
    severity
        "error" where a stage could not run, "warning" where the answer may be affected, else "info".
    """

    code: str
    message: str
    settings: tuple[str, ...] = ()
    severity: Severity = "warning"

    def __new__(cls, code: str, message: str, *_: Any, **__: Any) -> Self:
        return super().__new__(cls, message)

    def __getnewargs__(self) -> tuple[str, str]:  # type: ignore[override]
        return self.code, self.message


class InputError(ValueError):
    """A file, array or setting that cannot be used.

    Parameters
    ----------
    message
        The cause and the remedy.
    *settings
        The names of the settings that can resolve it.
    """

    def __init__(self, message: str, *settings: str) -> None:
        super().__init__(message, *settings)
        self.message, self.settings = message, settings

    def __str__(self) -> str:
        return f"{self.message} Settings: {', '.join(self.settings)}." if self.settings else self.message


class MissingValueError(InputError):
    """A required value that neither the settings nor the files supply. A form can ask for its `settings`."""
