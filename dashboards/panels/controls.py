"""The settings as form controls. Labels, groups, help, units, ranges and choices come from `Settings`."""

import re
from dataclasses import dataclass
from typing import Any

from dcelib.errors import Diagnostic, InputError
from dcelib.settings import AIF_RULES, PATH_SETTINGS, Settings
from dcelib.voxels import MODEL_TITLES

from .history import Version

# These groups describe the scan and are on the Acquisition tab. The others are at the side, and are reset.
INPUT_GROUPS = ("Scan", "ROIs", "Acquisition")
# Set by pointing at the images, or meaningless where nothing is written to disk.
HIDDEN_SETTINGS = ("outline", "seed_voxel", "artery_voxel", "save_corrected")
FILE_KINDS = dict.fromkeys(PATH_SETTINGS, "image") | {
    "series": "demo result settings image",
    "aif": "table image",
    "times": "table",
}
CHOICE_LABELS = MODEL_TITLES | {
    "auto": "automatic",
    "blind": "blind, from the tumour",
    "parker": "Parker's curve",
    "georgiou": "Georgiou's curve",
    "preclinical": "preclinical curve",
}
_SCHEMAS = Settings.model_json_schema()["properties"]


@dataclass(frozen=True)
class Control:
    name: str
    label: str
    help: str
    unit: str
    kind: str  # select, range, checkbox or text
    attributes: dict[str, Any]
    choices: dict[str, str]


def list_settings(is_input: bool) -> list[str]:
    """Return the names that have a control, either those in `INPUT_GROUPS` or the others."""
    names = [name for name in _SCHEMAS if name not in HIDDEN_SETTINGS]
    return [name for name in names if (Settings.get_group(name) in INPUT_GROUPS) == is_input]


def describe_control(name: str) -> Control:
    options = _SCHEMAS[name].get("anyOf", [_SCHEMAS[name]])
    choices = list(AIF_RULES) if name == "aif" else []
    for option in options:
        choices += option.get("enum", [option["const"]] if "const" in option else [])
        if choices and option["type"] == "integer":
            choices += map(str, range(option["minimum"], option["maximum"] + 1))
        if choices and option["type"] == "boolean":
            choices += ["on", "off"]
    attributes: dict[str, Any] = {}
    if choices or (name in FILE_KINDS and name != "t1"):
        kind, attributes = "select", {"data-files": FILE_KINDS.get(name)}
    elif maximum := options[0].get("exclusiveMaximum"):
        kind, attributes = "range", {"min": options[0]["minimum"], "max": maximum - 0.01, "step": 0.01}
    elif options[0]["type"] == "boolean":
        kind = "checkbox"
    else:  # not type=number, which drops a decimal comma: "3,9" would be 39
        placeholder = "not given" if Settings.get_group(name) in INPUT_GROUPS else "automatic"
        kind, attributes = "text", {"placeholder": placeholder, "autocomplete": "off"}
    labels = {choice: CHOICE_LABELS.get(choice, choice.replace("_", " ")) for choice in choices}
    help_text = _SCHEMAS[name]["description"]
    return Control(
        name, Settings.get_label(name), help_text, Settings.get_unit(name), kind, attributes, labels
    )


def apply_input(settings: Settings, name: str, value: str | bool) -> Settings:
    """Return `settings` with the text typed or chosen for `name`."""
    is_number = any(option["type"] == "number" for option in _SCHEMAS[name].get("anyOf", [_SCHEMAS[name]]))
    if is_number and isinstance(value, str) and re.fullmatch(r"\d*,\d+", value := value.strip()):
        if re.fullmatch(r"[1-9]\d{0,2},\d{3}", value):
            choices = f"{value.replace(',', '.')} or {value.replace(',', '')}"
            raise InputError(f"{value} is ambiguous. Type {choices}.", name)
        value = value.replace(",", ".")
    if name == "mask" and not value:
        return settings.replace(mask=None, outline=None, seed_voxel=None)
    try:
        return settings.replace(**{name: value})
    except InputError as error:
        raise InputError(error.message, name) from None


def reset_settings(version: Version) -> Settings:
    """Return the settings as opened, but with the present inputs, acquisition values and ROIs."""
    inputs = {name: value for name, value in version.settings if Settings.get_group(name) in INPUT_GROUPS}
    return version.initial_settings.model_copy(update=inputs)


def format_values(version: Version) -> dict[str, Any]:
    """Return what each control shows."""
    settings = version.settings
    values = {
        name: ", ".join(map(str, value)) if isinstance(value, tuple) else value for name, value in settings
    }
    values["outline"] = None
    if isinstance(settings.mask, tuple):
        values["mask"] = f"({len(settings.mask)} files)"
    if settings.outline or settings.seed_voxel:
        values["mask"] = "(drawn)" if settings.outline else "(grown from a voxel)"
    if settings.artery_voxel:
        values["aif"] = f"(voxel {values['artery_voxel']})"
    if isinstance(settings.delay, bool):
        values["delay"] = "on" if settings.delay else "off"
    if version.result_directory:
        values["series"] = str(version.result_directory)
    is_map = isinstance(settings.t1, str)
    return values | {"t1": None if is_map else settings.t1, "t1_map": settings.t1 if is_map else None}


def format_finding(finding: Diagnostic | InputError) -> str:
    """Return the message, followed by the labels of the controls that bear on it."""
    text = finding.message
    labels = {name: f"“{Settings.get_label(name)}”" for name in finding.settings if name in _SCHEMAS}
    for name, label in labels.items():
        if "_" in name:  # an identifier; any other name is also a plain word
            text = text.replace(name, label)
    unnamed = [label for name, label in labels.items() if label not in text and name not in HIDDEN_SETTINGS]
    return f"{text} See {', '.join(unnamed)}." if unnamed else text
