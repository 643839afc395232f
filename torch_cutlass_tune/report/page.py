"""The report as one HTML page, which needs no other file, no network and no script."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import resources

import jinja2
from markupsafe import Markup

from ..offline.inventory import LeftOut
from . import labels, plots, words
from .charts import Chart, to_svg
from .summary import Row, by_gpu
from .text import clipped

_LISTED = 12  # candidates or failures of one decision; level 4 times hundreds
_LONGEST = 1000  # characters of any one text


def render(rows: Sequence[Row], left_out: Sequence[LeftOut] = ()) -> str:
    environment = jinja2.Environment(
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["svg"] = _svg
    source = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    return environment.from_string(source).render(
        groups=by_gpu(rows),
        words=words,
        plots=plots,
        labels=labels,
        listed=_LISTED,
        left_out=words.left_out(left_out),
    )


def _shown(value: object) -> str:
    """Every value passes through here, and is then escaped unless it is our own markup."""
    return value if isinstance(value, Markup) else clipped(value, _LONGEST)


def _svg(chart: Chart) -> Markup:
    return Markup(to_svg(chart))  # matplotlib has escaped the labels
