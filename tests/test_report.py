from dataclasses import replace

import pytest

from dcelib import Analysis
from dcelib.report import methods, render, tables
from dcelib.roi.run_length import encode_outlines
from dcelib.study import Roi


@pytest.fixture
def open_report(browser, tmp_path):
    """Opens an analysis's report, and checks that it asked for nothing else and raised no error."""
    page, requests, errors = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))

    def show(analysis):
        (tmp_path / "report.html").write_text(render(analysis), "utf-8")
        page.goto((tmp_path / "report.html").as_uri(), timeout=120_000)
        page.wait_for_function(
            "() => [...document.querySelectorAll('figure')].every(f => f.querySelector('svg'))"
        )
        assert [url for url in requests if not url.startswith(("data:", "blob:"))] == [page.url]
        assert not errors
        return page

    yield show
    page.close()


def test_phantom_report_shows_figures_and_truth(open_report):
    page = open_report(Analysis(series="demo:phantom"))
    assert page.locator("figure .js-plotly-plot").count() == 10
    first_row = page.locator("table").first.locator("tbody tr").first.locator("td").all_inner_texts()
    assert (first_row[2], first_row[4]) == ("0.5", "1.5")
    assert float(first_row[3].split()[0]) == pytest.approx(1.5, rel=0.05)
    text = page.inner_text("main")
    for phrase in ("For research use only", "assumed", "1/min", "analysed with dcelib", "Chen L, et al."):
        assert phrase in text


def test_roi_names_stay_text(open_report, small_phantom):
    name = "<img src=x onerror=alert(1)><b>"
    outline = encode_outlines(
        [Roi(1, name, small_phantom.tumour), Roi(2, "Vein", small_phantom.truth["vein"])]
    )
    page = open_report(Analysis(series=small_phantom, outline=outline))
    assert page.locator("td", has_text=name).count() == 1
    assert page.locator(".legendtext", has_text=name).count() >= 3
    assert page.locator("img").count() == 0


def test_methods_follow_what_ran(small_phantom):
    default = methods.write_methods(Analysis(series=small_phantom))
    assert "No motion was detected" in default and "measured in an artery" in default
    assert "haematocrit 0.42" in default.partition("Assumed values")[2]
    options = {
        "aif": "georgiou",
        "model": "patlak",
        "motion": "none",
        "compartments": "none",
        "haematocrit": 0.4,
    }
    other = methods.write_methods(Analysis(series=small_phantom, **options))
    assert "Patlak" in other and "Motion was not corrected" in other and "CAM-CM" not in other
    assert "haematocrit 0.4" in other.partition("Assumed values")[0]
    assert [reference.split()[0] for reference in methods.list_references(other)] == ["Georgiou", "Sourbron"]


def test_numbers_are_rounded_once():
    assert [tables.format_number(value) for value in (0.0413548, 0.0413548e-2, 1e-9, None)] == [
        "0.0414",
        "0.000414",
        "0",
        "–",
    ]


@pytest.mark.parametrize("frames", [[0, 15, 39], [0, 12, 20, 30, 39]])
def test_few_frames_give_report_with_enhancement_maps(open_report, small_phantom, frames):
    study = replace(
        small_phantom, signal=small_phantom.signal[..., frames], times_s=small_phantom.times_s[frames] * 3
    )
    analysis = Analysis(series=study)
    text = open_report(analysis).inner_text("main")
    assert "Signal enhancement ratio" in text
    assert ("no kinetic model" in text) == (len(frames) == 3)
