"""Running notebooks, the results folder and the report. Notebooks are known here only as files."""
