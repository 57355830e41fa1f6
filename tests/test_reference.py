"""The generated reference pages are complete, and every diagnostic in the source can be documented."""

import re
from pathlib import Path

import dcelib
from dcelib import Settings
from docs import generate_reference


def test_messages_are_recovered_from_variables_and_f_strings():
    source = """
def check(count, is_severe):
    message = f"Only {count:d} frames. " + "Acquire more."
    severity = "error" if is_severe else "info"
    return Diagnostic("few_frames", message, ("times",), severity=severity), Diagnostic(**stored)
"""
    assert list(generate_reference.find_diagnostic_calls(source)) == [
        generate_reference.DiagnosticCall("few_frames", "Only … frames. Acquire more.", ("times",), severity)
        for severity in ("error", "info")
    ]


def test_diagnostics_have_snake_case_codes_and_name_existing_settings():
    sources = (path.read_text("utf-8") for path in Path(dcelib.__file__).parent.rglob("*.py"))
    calls = [call for source in sources for call in generate_reference.find_diagnostic_calls(source)]
    assert "no_roi" in {call.code for call in calls}
    assert [call.code for call in calls if not re.fullmatch(r"[a-z][a-z0-9_]*", call.code)] == []
    assert [call.code for call in calls if not set(call.settings) <= set(Settings.model_fields)] == []


def test_settings_page_has_defaults_units_and_ranges():
    page = generate_reference.render_settings()
    assert all(f"| `{name}` |" in page for name in Settings.model_fields)
    assert "| `flip` |  | degrees | ≥ 1, ≤ 90 |" in page and "| `model` | `extended_tofts` |" in page
