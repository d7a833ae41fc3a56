import re
from html import unescape

import pytest
from tensorboard.plugin_util import markdown_to_safe_html

from sa_rl.tracking.report import Report, format_upper_bound

MARKUP = "Q* | V* <b>x</b> [a](b) [/red] `c` __d__ &amp; \\ # 1 < 2 :smile:"


def test_markdown_shows_markup_literally():
    report = Report.from_sections({MARKUP: {MARKUP: MARKUP}})
    report.add_table(MARKUP, [MARKUP], [[MARKUP]])
    report.add_paragraph(MARKUP)
    html = markdown_to_safe_html(report.render_markdown())
    assert unescape(re.sub("<[^>]*>", "", html)).count(MARKUP) == 7
    assert "<table>" in html
    assert not re.search("<(b|a|em|code)[ >]", html)


def test_text_shows_markup_literally():
    report = Report.from_sections({MARKUP: {"label": MARKUP}})
    report.add_table(MARKUP, [MARKUP], [[MARKUP]])
    report.add_paragraph(MARKUP)
    assert str(report).count(MARKUP) == 6


def test_sections_are_aligned_and_wrapped():
    lines = str(Report.from_sections({"T": {"a": "word " * 40, "long": "x"}})).splitlines()
    assert lines[0] == "T"
    assert lines[-1] == "  long  x"
    assert lines[2].startswith(" " * 8 + "word")
    assert max(map(len, lines)) <= 100


def test_empty_sections_are_omitted():
    assert Report.from_sections({"A": {}, "B": {"x": "y"}}).sections == {"B": {"x": "y"}}


@pytest.mark.parametrize("row_count", [20, 2000])
def test_table_aligns_columns_and_escapes_control_characters(row_count):
    report = Report()
    report.add_table("", ["state", "value"], [["a\x1b", str(index)] for index in range(row_count)])
    lines = str(report).splitlines()[-row_count:]
    assert [line.split() for line in lines] == [["'a\\x1b'", str(i)] for i in range(row_count)]
    assert len(set(map(len, lines))) == 1


def test_upper_bound_is_rounded_up():
    assert [format_upper_bound(value) for value in (0.12341, 0.5)] == ["0.1235", "0.5"]
