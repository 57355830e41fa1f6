"""The dashboard: one widget, whose page is filled by Python. docs/architecture.md maps the files."""
