import pytest

from dashboards.panels import controls
from dashboards.panels.history import Version
from dashboards.panels.panel import TEMPLATES
from dcelib import InputError, Settings
from dcelib.errors import Diagnostic

CONTROLS = [
    controls.describe_control(name) for flag in (True, False) for name in controls.list_settings(flag)
]
OFFERED_VALUES = [(control.name, choice) for control in CONTROLS for choice in control.choices] + [
    (control.name, str(control.attributes[end]))
    for control in CONTROLS
    if control.kind == "range"
    for end in ("min", "max")
]


def test_every_setting_has_one_control_or_is_set_by_pointing():
    html = TEMPLATES.get_template("page.html").render(controls=controls, downloads={}, upload_limit_mb=1)
    counts = {name: html.count(f'id="dce-{name}"') for name in Settings.model_fields}
    assert counts == {name: int(name not in controls.HIDDEN_SETTINGS) for name in Settings.model_fields}


def test_choices_come_from_the_settings():
    assert list(controls.describe_control("compartments").choices) == ["auto", "none", *"23456"]
    assert list(controls.describe_control("delay").choices) == ["auto", "on", "off"]
    assert controls.describe_control("tr_ms").label == Settings.get_label("tr_ms")


@pytest.mark.parametrize(("name", "value"), OFFERED_VALUES)
def test_offered_value_is_accepted_and_shown_again(name, value):
    settings = controls.apply_input(Settings(), name, value)
    shown = controls.format_values(Version.from_settings(settings))[name]
    assert str(shown).removesuffix(".0") == value


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("tr_ms", "3,9", 3.9),
        ("tr_ms", " 3.9 ", 3.9),
        ("haematocrit", "0,425", 0.425),
        ("t1", "1,4", 1.4),
        ("vfa_flips", "2,10", (2, 10)),
        ("flip", "", None),
    ],
)
def test_typed_number_is_parsed(name, text, expected):
    assert getattr(controls.apply_input(Settings(flip=20), name, text), name) == expected


@pytest.mark.parametrize(
    ("text", "message"), [("1,400", "Type 1.400 or 1400"), ("0.004", "0.5"), ("4 ms", "4 ms")]
)
def test_invalid_number_names_its_control(text, message):
    with pytest.raises(InputError, match=message) as error:
        controls.apply_input(Settings(), "tr_ms", text)
    assert error.value.settings == ("tr_ms",)
    assert "“Repetition time”" in controls.format_finding(error.value)


def test_finding_names_controls_from_its_settings():
    diagnostic = Diagnostic("example", "The flip angle or tr_ms is wrong.", ("tr_ms", "flip", "outline"))
    expected = "The flip angle or “Repetition time” is wrong. See “Flip angle”."
    assert controls.format_finding(diagnostic) == expected
