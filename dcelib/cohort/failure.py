"""Why a study failed, worded for the terminal and, without paths, for the files that are shared."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from dcelib import readers
from dcelib.errors import InputError
from dcelib.settings import Settings

# A name such as "data" or "3" identifies nobody, and replacing it would garble the message.
_GENERIC_NAME = re.compile(r"[a-z]+|\d{1,4}|DICOM|DCE|T1|B1")
_ABSOLUTE_PATH = re.compile(r"(?<![^\s('\"])(/|[A-Za-z]:\\|\\\\)[^\s/\\]+[/\\]\S*\w")


@dataclass(frozen=True)
class Failure:
    """`reason` holds no path or file name; `details`, which may, is only printed."""

    reason: str
    details: str = ""


def describe_failure(error: Exception, settings: Settings, output_directory: Path) -> Failure:
    """Describe an error raised by the study with these `settings`."""
    if isinstance(error, InputError):
        columns = [name for name in error.settings if name in Settings.model_fields]
        details = error.message + (f" Columns: {', '.join(columns)}." if columns else "")
        return Failure(_redact_paths(details, settings, output_directory), details)
    if isinstance(error, MemoryError):
        return Failure("This scan needs more memory than is free. Crop it, or use a larger machine.")
    # Other exceptions may quote anything, so their text is not shared.
    if isinstance(error, OSError) and error.strerror:
        return Failure(f"A file could not be read or written: {error.strerror}.", str(error))
    name = type(error).__name__
    return Failure(
        f"Unexpected {name}. Run the study again to see its details.", f"Unexpected {name}: {error}"
    )


def _redact_paths(message: str, settings: Settings, output_directory: Path) -> str:
    """Replace each input's path, and the names above and below it, with the setting's name: ``<mask>``."""
    replacements = {f"{output_directory}{os.sep}": ""}
    for setting, path in settings.paths().items():
        files = [path, Path(os.path.realpath(path))]
        with suppress(InputError, OSError, BadZipFile):
            files += readers.list_input_files(path)
            if path.suffix.lower() == ".zip":
                with ZipFile(path) as archive:
                    files += [path / name for name in archive.namelist()]
        paths = {str(item) for file in files for item in (file, *file.parents[:-1])}
        names = {part for file in files for part in (*file.parts[1:], file.name.partition(".")[0]) if part}
        texts = paths | {name for name in names if not _GENERIC_NAME.fullmatch(name)}
        if not path.name.isdigit() and path.name not in Settings.model_fields:
            texts.add(path.name)
        replacements = dict.fromkeys(texts, f"<{setting}>") | replacements | {str(path): f"<{setting}>"}
    if present := sorted((text for text in replacements if text in message), key=len, reverse=True):
        # A match extends over any entry below it, such as a member of an archive.
        alternatives = (re.escape(text) + (r"(?!\w)" if replacements[text] else "") for text in present)
        pattern = rf"(?<!\w)({'|'.join(alternatives)})([/\\]\S*\w)?"
        message = re.sub(pattern, lambda match: replacements[match[1]], message)
    message = _ABSOLUTE_PATH.sub("<path>", message)  # such as that of a temporary directory
    return message.encode(errors="replace").decode()  # a file name need not be valid UTF-8
