"""Which of the series in a DICOM export, a converted directory or a Bruker study are read together."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from dcelib.errors import Diagnostic, InputError, MissingValueError
from dcelib.readers.baseline import check_first_frame_gain, prepend_baseline
from dcelib.readers.stack import Note, ReadRequest, Stack, format_shape
from dcelib.readers.timing import subtract_times_of_day

MIN_DYNAMIC_VOLUME_COUNT = 4  # fewer are a pre-contrast series or anatomy, if there is a longer series
MAX_TR_MS = 500  # longer is diffusion or T2*
MAX_BASELINE_GAP_S = 900
PLANE_TOLERANCE_MM, ECHO_TOLERANCE_MS, TR_TOLERANCE_MS = 1e-3, 0.2, 0.05  # headers round their values
MIN_FLIP_RATIO = 2  # closer angles do not determine T1
# Words of DICOM's ImageType, which sidecars repeat, for images that are not the tissue's signal.
NON_MAGNITUDE_TYPES = {"P", "PHASE", "R", "REAL", "I", "IMAGINARY", "SUB", "SUBTRACT", "SUBTRACTION"}
NON_MAGNITUDE_TYPES |= {"LOCALIZER", "MIP", "PROJECTION"}
NOT_SIGNAL_DESCRIPTION = re.compile(r"(?<![A-Z])(SUB(?!-)|SUBTRACT\w*|MIP)(?![A-Z])")
# The images of a Dixon scan by preference, as words of ImageType or of a description. Others rank 0.
DIXON_RANKS = {
    2: "W|WATER",
    -1: "IP|IN|IN_?PHASE",
    -2: "OP|OPP|(?:OPP|OUT|OUT_OF)_?PHASE",
    -3: r"F|FAT(?![ _-]?S[AU])",
}


@lru_cache(1024)
def parse_image_types(*texts: str) -> frozenset[str]:
    """Return the words of DICOM's ImageType, or of a sidecar's."""
    return frozenset(re.findall(r"\w+", " ".join(texts).upper()))


@cache
def get_dixon_rank(image_types: frozenset[str], description: str) -> int:
    """Return how suitable the Dixon component is: water highest, then an ordinary image, and fat lowest."""
    for texts in (image_types, [description.upper()]):
        for rank, words in DIXON_RANKS.items():
            if any(re.search(f"(?:^|[_ -])(?:{words})(?:[_:]|$)", text) for text in texts):
                return rank
    return 0


def is_signal(image_types: frozenset[str], description: str) -> bool:
    """Return whether images are magnitudes as acquired, and not phase, subtraction or localiser images."""
    is_named_derived = "ORIGINAL" not in image_types and NOT_SIGNAL_DESCRIPTION.search(description.upper())
    return not image_types & NON_MAGNITUDE_TYPES and not is_named_derived


def group_by[T](items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def create_quantiser(tolerance: float) -> Callable[[Any], Any]:
    """Return a function that maps a number or tuple to the first one it saw within `tolerance`."""
    known: list[Any] = []

    @cache
    def quantise(value: Any) -> Any:
        if np.isnan(value).any():
            return value
        match = next((each for each in known if np.abs(np.subtract(each, value)).max() <= tolerance), None)
        if match is None:
            known.append(value)
        return value if match is None else match

    return quantise


@dataclass(frozen=True, eq=False)
class Series:
    """The headers of one series, or of several that hold one frame each. Unknown numbers are NaN."""

    items: Sequence[Any]  # the slices or files that its reader loads
    numbers: tuple[int, ...]
    shape: tuple[int, ...]  # (x, y, z, volumes)
    plane: tuple[float, ...]  # the steps along x and y in mm
    study_uid: str = ""
    description: str = ""  # free text, which may identify the patient: for grouping, never for output
    image_types: frozenset[str] = frozenset()
    flip: float = math.nan
    tr_ms: float = math.nan
    echo_ms: float = 0
    start_s: float = math.nan  # time of day

    @property
    def volume_count(self) -> int:
        return self.shape[3]

    @property
    def title(self) -> str:
        low, high = min(self.numbers), max(self.numbers)
        return (f"series {low}" + f" to {high}" * (high > low)) if high else "an unnumbered series"

    @property
    def is_signal(self) -> bool:
        return is_signal(self.image_types, self.description)

    @property
    def dixon_rank(self) -> int:
        return get_dixon_rank(self.image_types, self.description)

    @property
    def name(self) -> str:
        """The description without its numbers."""
        return re.sub(r"[\d.]+", "", self.description.upper())

    @property
    def grid(self) -> Hashable:
        return self.study_uid, self.shape[:2], self.plane

    @property
    def excitation(self) -> str:
        return f"TR {self.tr_ms:.1f} ms, flip {self.flip:.0f}".replace("nan", "?")

    @property
    def protocol(self) -> Hashable:
        return self.grid, self.excitation, self.echo_ms, self.image_types, self.is_signal, self.dixon_rank

    def precedes(self, other: Series) -> bool:
        lead_s = subtract_times_of_day(other.start_s, self.start_s)
        return lead_s > 0 if abs(lead_s) > 0 else min(self.numbers) < min(other.numbers)


type Loader = Callable[[Series, ReadRequest], Stack]


def _format_runs(runs: list[Series]) -> str:
    return "; ".join(
        f"{run.title} ({run.volume_count} of {format_shape(run.shape[:3])}, {run.excitation})"
        for run in sorted(runs, key=lambda run: run.numbers)[:30]
    )


def _merge_runs(parts: list[Series]) -> Series:
    first = parts[0]
    for part in parts[1:]:
        first = part if part.precedes(first) else first
    return replace(
        first,
        items=[item for part in parts for item in part.items],
        numbers=tuple(sorted(number for part in parts for number in part.numbers)),
        shape=(*first.shape[:3], sum(part.volume_count for part in parts)),
    )


def _join_single_volumes(series: list[Series]) -> list[Series]:
    """Series of one volume that share a protocol are the frames of one run, as Siemens saves them."""
    plane, echo, tr = map(create_quantiser, (PLANE_TOLERANCE_MM, ECHO_TOLERANCE_MS, TR_TOLERANCE_MS))
    series = [replace(s, plane=plane(s.plane), echo_ms=echo(s.echo_ms), tr_ms=tr(s.tr_ms)) for s in series]
    runs = [each for each in series if each.volume_count > 1]
    singles = [each for each in series if each.volume_count == 1]
    for group in group_by(singles, lambda each: each.protocol):
        # One angle of a flip-angle set, before or after contrast, may share the protocol but not the name.
        flip_names = {each.name for each in singles if abs(each.flip - group[0].flip) > 0.5}
        named_as_flips = [each for each in group if each.name in flip_names]
        parts = [[each] for each in named_as_flips] if len(named_as_flips) <= 2 else [named_as_flips]
        parts.append([each for each in group if each.name not in flip_names])
        runs += [_merge_runs(part) for part in parts if part]
    return runs


def _keep_best_components(runs: list[Series]) -> list[Series]:
    """Of runs that differ only in echo or Dixon component, keep the water image of the first echo."""
    kept = []
    for group in group_by(runs, lambda run: (run.grid, run.excitation, run.volume_count > 1)):
        for run in group:
            # An aborted scan may lack one component of its last frame.
            siblings = [other for other in group if abs(other.volume_count - run.volume_count) <= 1]
            if (run.dixon_rank, -run.echo_ms) == max((each.dixon_rank, -each.echo_ms) for each in siblings):
                kept.append(run)
    return kept


def read_selected_series(path: Path, series: list[Series], load: Loader, request: ReadRequest) -> Stack:
    """Choose among `series` for the purpose of `request`, and read the choice with `load`."""
    runs = _join_single_volumes(series)
    signal_runs = _keep_best_components([run for run in runs if run.is_signal])
    if request.purpose != "series":
        return load(_select_static(path, signal_runs or runs), request)

    dynamic, forced_baseline = _select_dynamic(path, runs, signal_runs, request.series_number)
    others = [run for run in signal_runs if run is not dynamic and run.study_uid == dynamic.study_uid]
    earlier = [run for run in others if run.precedes(dynamic)]
    t1_weighted = [run for run in earlier if run.tr_ms <= MAX_TR_MS and run.flip <= 90]
    flip_sets = _find_flip_sets(t1_weighted, MIN_FLIP_RATIO)
    flip_set = flip_sets[0] if len(flip_sets) == 1 else []
    stack = load(dynamic, request)
    if len(set(dynamic.numbers)) > 1:
        check_first_frame_gain(stack, request.note)
    candidates = [run for run in earlier if run not in flip_set or run.name == dynamic.name]
    if baseline := forced_baseline or _find_baseline(dynamic, candidates):
        is_forced = baseline is forced_baseline
        stack = prepend_baseline(load(baseline, request), stack, baseline.title, is_forced, request.note)
    else:
        not_later = [run for run in others if run not in flip_set and not dynamic.precedes(run)]
        _note_unjoined_baselines(dynamic, not_later, request.note)
    _note_excluded_frames(dynamic, runs, signal_runs, request.note)
    return replace(stack, flip_stack=_load_flip_set(flip_set, load, request)) if flip_set else stack


def _select_dynamic(
    path: Path, runs: list[Series], signal_runs: list[Series], number: int | None
) -> tuple[Series, Series | None]:
    """Return the dynamic run, and the pre-contrast run if `number` names one."""
    if number is None:
        repeated = [run for run in signal_runs if run.volume_count > 1]
        t1_weighted = [run for run in repeated if not run.tr_ms > MAX_TR_MS]
        long = [run for run in t1_weighted if run.volume_count >= MIN_DYNAMIC_VOLUME_COUNT]
        chosen = long or t1_weighted or repeated or signal_runs or runs
        chosen = [run for run in chosen if not any(_find_baseline(other, [run]) for other in chosen)]
    else:
        chosen = [run for run in runs if number in run.numbers]
        chosen = [run for run in chosen if run in signal_runs] or chosen
    if len(chosen) > 1 and len({run.numbers for run in chosen}) == 1:
        raise InputError(f"{path} holds {_format_runs(chosen)}. Give the files of one scan from one visit.")
    if len(chosen) != 1:
        raise MissingValueError(
            f"{path} holds {_format_runs(chosen or runs)}. Choose the dynamic one by its number.",
            "series_number",
        )
    (run,) = chosen
    if not run.is_signal:
        raise InputError(
            f"{run.title.capitalize()} in {path} holds phase, subtraction or localiser images. Give the "
            "magnitude images."
        )
    later = [other for other in runs if other.protocol == run.protocol and run.precedes(other)]
    if number is not None and later and run.volume_count < MIN_DYNAMIC_VOLUME_COUNT:
        return min(later, key=lambda other: other.numbers), run
    return run, None


def _find_baseline(dynamic: Series, runs: list[Series]) -> Series | None:
    """Return the latest of `runs` that can hold the pre-contrast frames of `dynamic`."""
    candidates = [
        run
        for run in runs
        if run.protocol == dynamic.protocol
        and run.volume_count < MIN_DYNAMIC_VOLUME_COUNT
        and run.precedes(dynamic)
        and not subtract_times_of_day(dynamic.start_s, run.start_s) > MAX_BASELINE_GAP_S
    ]
    return next((run for run in candidates if not any(map(run.precedes, candidates))), None)


def _note_unjoined_baselines(dynamic: Series, earlier: list[Series], note: Note) -> None:
    """Name the earlier series that resemble pre-contrast frames of `dynamic`, but do not qualify."""
    adjacent = [run for run in earlier if not any(run.precedes(other) for other in earlier)]
    similar = [
        run
        for run in earlier
        if (run.grid == dynamic.grid and not run.tr_ms > MAX_TR_MS)
        or (run in adjacent and run.excitation == dynamic.excitation)
    ]
    if similar:
        message = (
            f"Not joined to the dynamic {_format_runs([dynamic])}: {_format_runs(similar)}. Pre-contrast "
            f"frames need the same protocol, a count of at most {MIN_DYNAMIC_VOLUME_COUNT - 1}, and a start "
            f"at most {MAX_BASELINE_GAP_S // 60} minutes earlier. Check that the dynamic series starts "
            "before the contrast arrives."
        )
        note(Diagnostic("baseline_series_excluded", message, ("series_number",)))


def _note_excluded_frames(dynamic: Series, runs: list[Series], kept: list[Series], note: Note) -> None:
    """Name the other components of `dynamic`, and the series among its frames whose protocol deviates."""
    components = [run for run in runs if run.is_signal and run not in kept and dynamic in kept]
    if any((run.grid, run.excitation) == (dynamic.grid, dynamic.excitation) for run in components):
        message = "Images of later echoes or other Dixon components were left out."
        note(Diagnostic("images_excluded", message, ("series_number",), "info"))
    first, last = min(dynamic.numbers), max(dynamic.numbers)
    deviating = [
        run
        for run in kept
        if run.protocol != dynamic.protocol
        and (run.study_uid, run.name, run.image_types)
        == (dynamic.study_uid, dynamic.name, dynamic.image_types)
        and first <= min(run.numbers) <= last + (last > first)
        and not run.precedes(dynamic)
    ]
    if deviating:
        message = (
            f"Named like the frames, but left out for another grid or protocol: {_format_runs(deviating)}. "
            "The times allow for the gap."
        )
        note(Diagnostic("frames_excluded", message))


def _find_flip_sets(runs: list[Series], min_ratio: float = 1) -> list[list[Series]]:
    """Return each group of runs that has one grid and TR, and one series for each of several flip angles."""
    flip_sets = []
    for group in group_by(runs, lambda run: (run.grid, f"{run.tr_ms:.1f}", run.dixon_rank)):
        # The dynamic scan may be among them, and must not pass for repeats at its flip angle.
        max_count = 2 * min(run.volume_count for run in group)
        group = [run for run in group if run.volume_count <= max_count and run.flip > 0]
        for same_flip in group_by(group, lambda run: run.flip):
            # So may its pre-contrast series, whose name differs from that of the other angles.
            names = {run.name for run in group if run not in same_flip}
            if any(run.name in names for run in same_flip):
                group = [run for run in group if run not in same_flip or run.name in names]
        flips = {run.flip for run in group}
        if 1 < len(flips) >= sum(len(run.numbers) for run in group) and max(flips) >= min_ratio * min(flips):
            flip_sets.append(group)
    return flip_sets


def _select_static(path: Path, runs: list[Series]) -> Series:
    """Return the only run, or else the only flip-angle set."""
    if len(runs) == 1:
        return runs[0]
    flip_sets = _find_flip_sets(runs)
    if len(flip_sets) != 1:
        raise InputError(
            f"{path} holds {_format_runs(runs)}. Copy the map, or one series for each flip angle at one TR, "
            "to a directory of its own."
        )
    return _merge_runs(flip_sets[0])


def _load_flip_set(flip_set: list[Series], load: Loader, request: ReadRequest) -> Stack | None:
    """Return the flip-angle images found beside a series, or None: they were not asked for."""
    diagnostics: list[Diagnostic] = []
    try:
        stack = load(_merge_runs(flip_set), ReadRequest("flip_angles", diagnostics.append))
    except InputError:
        stack = None
    if stack is None or any(each.severity != "info" for each in diagnostics):
        message = (
            f"The flip-angle images in {_merge_runs(flip_set).title} were not used for T1: they differ in "
            "grid or gain, or cannot be read. Give them as vfa to see the cause."
        )
        request.note(Diagnostic("flip_series_excluded", message, ("vfa", "t1")))
        return None
    return stack
