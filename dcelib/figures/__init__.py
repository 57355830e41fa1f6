"""One function per figure, each returning a plotly figure, for notebooks, reports and the dashboard."""
