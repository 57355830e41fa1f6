from datetime import datetime, timedelta

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dcelib import readers
from dcelib.errors import InputError

TIMES_S = 4.5 * np.arange(30)


def compute_bolus(times_s):
    return 6 * np.exp(-(((times_s - 40) / 9) ** 2)) + 1 / (1 + np.exp((45 - times_s) / 5))


PLASMA = compute_bolus(TIMES_S)


def write_columns(directory, header, *columns, separator=",", decimal="."):
    rows = [separator.join(f"{value:.9g}".replace(".", decimal) for value in row) for row in zip(*columns)]
    (directory / "t.csv").write_text("\n".join([header, *rows]), "utf-8")
    return directory / "t.csv"


@pytest.mark.parametrize(
    ("header", "columns", "style"),
    [
        ("time_s,plasma_mM", (TIMES_S, PLASMA), {}),
        ("Time (s);Plasma (mM)", (TIMES_S, PLASMA), {"separator": ";", "decimal": ","}),
        ("\ufeffAorta, visit 1\n\nCp\tTime [min]", (PLASMA, TIMES_S / 60), {"separator": "\t"}),
        ("time_ms,plasma (µM)", (1000 * TIMES_S, 1000 * PLASMA), {}),
        ("Time,Plasma\n[min],[mM]", (TIMES_S / 60, PLASMA), {}),
        ("t,Cp (µmol/mL)", (TIMES_S, PLASMA), {}),
        ("t,Cp (mol/m3)", (TIMES_S, PLASMA), {}),
        ("t,Cp\ns,mol m⁻³", (TIMES_S, PLASMA), {}),
        ("t,Cp [mmol L-1]", (TIMES_S, PLASMA), {}),
        ("t,Cp (nmol/mL)", (TIMES_S, 1000 * PLASMA), {}),
        ("t,Cp (mmol/mL)", (TIMES_S, PLASMA / 1000), {}),
        ("Time S,Plasma M M", (TIMES_S, PLASMA), {}),
        ("t,Cp (M)", (TIMES_S, PLASMA / 1000), {}),
        ("time_s,blood_mM", (TIMES_S, 0.6 * PLASMA), {}),
        ("time_s,blood_mM,plasma_mM", (TIMES_S + 500, 0 * PLASMA, PLASMA), {}),
        ("# time_s plasma_mM", (TIMES_S, PLASMA), {"separator": " "}),
        ("", (TIMES_S, PLASMA), {}),
        ("plasma_mM", (PLASMA,), {"decimal": ","}),
    ],
)
def test_input_function_table_formats(tmp_path, header, columns, style):
    plasma = readers.read_aif(write_columns(tmp_path, header, *columns, **style), TIMES_S, 0.4)
    np.testing.assert_allclose(plasma, PLASMA, rtol=1e-7)


def test_input_function_on_another_grid(tmp_path):
    fine = np.arange(0, 200, 1.3)
    plasma = readers.read_aif(
        write_columns(tmp_path, "time_s,plasma_mM", fine, compute_bolus(fine)), TIMES_S, 0.4
    )
    np.testing.assert_allclose(plasma, PLASMA, atol=0.02)


@pytest.mark.parametrize(
    ("header", "columns", "cause"),
    [
        ("time,plasma_mM", (TIMES_S / 60, PLASMA), "time_min"),
        ("time_s,plasma_mM", (TIMES_S[:15], PLASMA), "Cover the scan"),
        ("time_s,plasma_mM", (TIMES_S, 300 * PLASMA), "no arterial concentration"),
        ("time_s,plasma_mM", (TIMES_S[::-1], PLASMA), "does not increase"),
        ("time_s,Cp (mg/mL)", (TIMES_S, PLASMA), "mass concentration"),
        ("time_s,left,right", (TIMES_S, PLASMA, PLASMA), "Name the right one plasma_mM"),
        ("time_s,plasma_mM", (TIMES_S, np.where(TIMES_S == 9, np.nan, PLASMA)), "Line 4"),
    ],
)
def test_ambiguous_input_function_is_refused(tmp_path, header, columns, cause):
    with pytest.raises(InputError, match=cause):
        readers.read_aif(write_columns(tmp_path, header, *columns), TIMES_S, 0.4)


@pytest.mark.parametrize(
    "text",
    [
        "time_s\n10\n14.5\n22\n",
        "0\n4,5\n12\n",
        "0 4.5 12",
        "Time (mm:ss)\n00:55\n00:59.5\n01:07\n",
        "0:00\n0:04,5\n0:12\n",
        "2031-06-27T23:59:55Z\n2031-06-28T00:59:59.5+01:00\n2031-06-28T00:00:07Z\n",
        "frame,acquired time\n1,2031-06-27 10:00:00\n2,2031-06-27 10:00:04.5\n3,2031-06-27 10:00:12\n",
        "time\n12:59:55 PM\n12:59:59.5 PM\n1:00:07 PM\n",
        "Time point,Time (s)\n1,0\n2,4.5\n3,12\n",
        'time_ms\n"990"\n"5,490"\n"12,990"\n',
        "0,4.5,12",
        "Frame;Time (min)\n1;0\n2;0,075\n3;0,2\n",
        "time\n23:59:55\n23:59:59.5\n00:00:07\n",
    ],
)
def test_frame_times_table_formats(tmp_path, text):
    (tmp_path / "t.txt").write_text(text)
    np.testing.assert_allclose(readers.read_times(tmp_path / "t.txt", 3), [0, 4.5, 12])


@pytest.mark.parametrize(
    ("times", "cause"),
    [([0, 5], "2 times"), ([0, 5, 5], "Line 4"), ([0, 0.1, 0.2], "time_min"), ([0, 5e3, 1e4], "time_ms")],
)
def test_wrong_frame_times_are_refused(tmp_path, times, cause):
    with pytest.raises(InputError, match=cause):
        readers.read_times(write_columns(tmp_path, "time", times), 3)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("frame\n1\n2\n3\n", "frame numbers"),
        ("Volume index\n0\n2\n4\n", "frame numbers"),
        ("0\n1\n2\n", "frame numbers"),
        ("time\n10:01\n10:02\n10:03\n", "HH:MM or MM:SS"),
        ("time\n0:00\n0:04\nlate\n", "Line 4"),
    ],
)
def test_ambiguous_times_table_is_refused(tmp_path, text, cause):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        readers.read_times(tmp_path / "t.csv", 3)


@given(
    st.lists(st.integers(4, 120), min_size=2, max_size=30),
    st.integers(0, 86_399),
    st.sampled_from(["%H:%M:%S", "%Y-%m-%dT%H:%M:%S"]),
)
def test_clock_times_round_trip(tmp_path_factory, steps_s, start_s, time_format):
    times_s, file = np.cumsum([0, *steps_s]), tmp_path_factory.mktemp("times") / "t.csv"
    moments = [datetime(2031, 6, 27) + timedelta(seconds=start_s + int(time_s)) for time_s in times_s]
    file.write_text("\n".join(moment.strftime(time_format) for moment in moments))
    np.testing.assert_allclose(readers.read_times(file, len(times_s)), times_s)
