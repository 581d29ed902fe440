"""Views of a Report: pages, text for other programs, and files. They decide nothing."""

from evals.reports.downloads import write_file
from evals.reports.formats import as_dict
from evals.reports.html import TEMPLATES, render_part, side_by_side, templates
from evals.reports.training_rows import DatasetKind, write_dataset

__all__ = [
    "TEMPLATES",
    "DatasetKind",
    "as_dict",
    "render_part",
    "side_by_side",
    "templates",
    "write_dataset",
    "write_file",
]
