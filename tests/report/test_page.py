from collections import Counter, defaultdict
from html.parser import HTMLParser

import matplotlib
import pytest

from tests.report.entries import HOSTILE, entry_of, finalist, hostile_entries, timed
from torch_cutlass_tune.core.problem import Problem
from torch_cutlass_tune.report import page, plots
from torch_cutlass_tune.report.summary import summarise
from torch_cutlass_tune.report.text import printable

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


class Page(HTMLParser):
    """The elements of a page, and the text that follows each kind of start tag."""

    def __init__(self, *entries):
        super().__init__()
        self.tags, self.values, self.texts = [], defaultdict(list), defaultdict(list)
        self.source = page.render(summarise(entries))
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        for name, value in attributes:
            self.values[name].append(value)

    def handle_data(self, data):
        if self.tags and data.strip():
            self.texts[self.tags[-1]].append(data.strip())


@pytest.fixture(scope="module")
def harmless():
    return Page(*hostile_entries("harmless"))


def test_the_page_has_every_plot_and_refers_to_nothing_outside_itself(harmless):
    assert harmless.tags.count("svg") == 6
    assert not {"script", "link", "img", "image", "iframe", "object"} & set(harmless.tags)
    links = harmless.values["href"] + harmless.values["xlink:href"]
    assert {link.removeprefix("#") for link in links} <= set(harmless.values["id"])
    assert "target" not in harmless.values
    assert harmless.source.count("url(") == harmless.source.count("url(#")


def test_text_from_a_file_adds_no_element_or_attribute(harmless):
    hostile = Page(*hostile_entries())
    assert Counter(hostile.tags) == Counter(harmless.tags)
    assert hostile.values.keys() == harmless.values.keys()
    assert hostile.source.replace("\n", "").isprintable()
    for tag in ("h2", "a", "td", "summary", "code"):
        assert any(printable(HOSTILE) in text for text in hostile.texts[tag])


@pytest.mark.parametrize("text", [r"$\nosuch{$ $x^2$", "</text><b>&amp;", "显卡\x1b\ud800"])
def test_a_label_in_a_plot_stays_text_whatever_matplotlib_was_told(text):
    with matplotlib.rc_context({"text.usetex": True, "svg.fonttype": "path"}):
        labels = Page(*hostile_entries(text)).texts["text"]
    assert sum(label.startswith(f"#1 {printable(text)} 512x") for label in labels) == 5


def test_a_plot_with_nothing_to_show_says_why():
    bare = Page(entry_of(finalist("cutlass", 40), tuning_seconds=0))
    assert bare.tags.count("svg") == 1
    for why in (
        "ATen was in none of these contests",
        "Only swizzle 2 was timed",
        "TORCHINDUCTOR_CUTLASS_SWIZZLE_VALUES=1,2,4,8",
        "None of these decisions records how long",
        "Nothing failed",
    ):
        assert why in bare.source


def test_swizzles_of_different_kernels_are_not_compared():
    source = Page(entry_of(measured=(timed(10, "a", 1), timed(20, "b", 2)))).source
    assert "No kernel was timed with more than one swizzle" in source


def test_the_plots_hold_the_figures_of_the_table():
    lost = entry_of(finalist("aten", 5), finalist("cutlass", 6), problem=Problem.linear(8, 8, 8))
    rows = summarise([lost, entry_of(measured=(timed(40), timed(50, swizzle=4, phase="probe")))])

    def shown(plot):
        return [(lane.value, lane.points) for lane in plot(rows).lanes]

    assert shown(plots.speedups) == [("ATen won", []), ("1.25x", [("cutlass", 1.25)])]
    assert shown(plots.candidates)[1] == ("2 timed", [("ranked", 0), ("probe", 25)])
    assert shown(plots.swizzles) == [("1 pair", [("swizzle 2", 0), ("swizzle 4", 25)])]
    assert shown(plots.seconds) == [("2.0 s", [("", 2)])] * 2
    assert shown(plots.repayments) == [("never", []), ("200,000", [("", 200_000)])]


def test_absurd_times_are_still_drawn():
    measured = (timed(5e-324), timed(1e308, swizzle=4))
    entries = [
        entry_of(finalist("aten", 1e300), finalist("cutlass", 1e-300), measured=measured),
        entry_of(tuning_seconds=1e300, kernels="older"),
    ]
    assert Page(*entries).tags.count("svg") == 5


def test_each_of_many_exhaustive_searches_is_shown_in_a_few_kilobytes():
    measured = tuple(timed(40 + place / 50, f"kernel {place}") for place in range(400))
    entries = [entry_of(problem=Problem.linear(m, 64, 64), measured=measured) for m in range(1, 61)]
    large = Page(*entries)
    assert large.texts["text"].count("#60 mm 60x64x64 bfloat16") == 4
    assert "388 more candidates" in large.source
    assert len(large.source) < 30_000 * len(entries)
