"""Figures of a `Motion` record: displacement against time, and time cuts before and after correction."""

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from dcelib.figures import style
from dcelib.motion import Motion

__all__ = ["plot_displacement", "plot_time_cuts"]


def plot_displacement(motion: Motion, times_s: np.ndarray) -> go.Figure:
    """Plot the body's mean displacement along each axis, and the magnitude that 95% of it stays within."""
    figure = go.Figure()
    if motion.magnitude_mm.size:
        figure.add_scatter(
            x=times_s, y=motion.magnitude_mm, name="95th percentile", fill="tozeroy", line_color=style.GRID
        )
        for name, values, colour in zip("xyz", motion.displacement_mm.T, style.SERIES):
            if values.any():
                figure.add_scatter(x=times_s, y=values, name=f"Mean along {name}", line_color=colour)
    figure.update_traces(mode="lines", hovertemplate="%{x:.0f} s: %{y:.2f} mm")
    if corrupted := list(motion.corrupted_frames):
        marker = {"symbol": "x", "color": style.RED, "size": 9}
        figure.add_scatter(
            x=times_s[corrupted], y=[0] * len(corrupted), name="Down-weighted", mode="markers", marker=marker
        )
    return style.apply_style(figure, 300, xaxis_title=style.TIME, yaxis_title="Displacement (mm)")


def plot_time_cuts(motion: Motion, times_s: np.ndarray) -> go.Figure:
    """Plot one line of voxels against time, before and after correction. Still tissue gives level bands."""
    figure = make_subplots(
        1,
        2,
        shared_yaxes=True,
        horizontal_spacing=0.03,
        subplot_titles=("As acquired", "Corrected; blue is missing"),
    )
    if motion.corrected:
        for column, cut in enumerate((motion.cut_before, motion.cut_after), 1):
            template = "%{x:.0f} s, voxel %{y}: %{z:.4g}<extra></extra>"
            heatmap = go.Heatmap(x=times_s, z=cut, coloraxis="coloraxis", hovertemplate=template)
            figure.add_trace(heatmap, 1, column)
        low, high = np.nanquantile(motion.cut_before, [0, 0.99])
        figure.update_coloraxes(colorscale="gray", cmin=low, cmax=high, showscale=False)
        fixed = [f"{name} = {index}" for name, index in zip("xyz", motion.cut_voxel)]
        del fixed[motion.cut_axis]
        figure.update_layout(yaxis_title=f"{'xyz'[motion.cut_axis]} (voxels) at {', '.join(fixed)}")
    figure.update_xaxes(title=style.TIME, showgrid=False).update_yaxes(showgrid=False, zeroline=False)
    return style.apply_style(figure.update_annotations(font_size=13), plot_bgcolor=style.SKY)
