"""One HTML file of tables and pictures. It runs no script, and needs no other file."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from refseg_fast.files import write_atomically


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    """Each starts with its name."""


class Histogram(NamedTuple):
    title: str
    counts: Sequence[int]
    """Of IoUs, in tenths."""


class Panel(NamedTuple):
    picture: Image.Image
    name: str
    value: str


class Case(NamedTuple):
    phrase: str
    source: str
    panels: Sequence[Panel]


class Gallery(NamedTuple):
    title: str
    rule: str
    """How its cases were chosen."""
    cases: Sequence[Case]


class Section(NamedTuple):
    title: str
    summary: str
    scores: Table
    remarks: Sequence[str]
    histograms: Sequence[Histogram]
    breakdowns: Sequence[Table]
    galleries: Sequence[Gallery]


_STYLE = """
:root { color-scheme: light dark; --faint: light-dark(#59636e, #9ba5b0);
  --line: light-dark(#d8dee4, #3a4149); }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1400px; margin: 0 auto; padding: 8px 20px 40px;
  overflow-wrap: anywhere; }
h1 { font-size: 1.6em; margin: 1em 0 0; }
h2 { font-size: 1.25em; margin: 1.6em 0 0; }
p { margin: .3em 0 .8em; }
small, .faint { color: var(--faint); }
nav a { margin-right: 1.2em; white-space: nowrap; }
summary { cursor: pointer; font-weight: 600; margin: .8em 0 .3em; }
.scroll { overflow: auto; max-height: 30em; width: fit-content; max-width: 100%; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: break-word; }
th, td { padding: 4px 12px; border-bottom: 1px solid var(--line); text-align: right; max-width: 24em; }
th:first-child { text-align: left; padding-left: 0; }
thead th { position: sticky; top: 0; background: Canvas; vertical-align: bottom; }
tbody th { font-weight: normal; }
figure { margin: 0; min-width: 0; }
.histograms { display: flex; flex-wrap: wrap; align-items: end; gap: 16px 32px; margin: 1.2em 0; }
.histograms figure { width: 260px; }
.bars { display: flex; align-items: end; gap: 2px; height: 70px; border-bottom: 1px solid var(--faint); }
.bars div { flex: 1; background: #1597ad; }
.ends { display: flex; justify-content: space-between; font-size: .87em; }
.panels figcaption { font-size: .87em; text-align: center; }
.cases { display: grid; gap: 22px 28px;
  grid-template-columns: repeat(auto-fill, minmax(min(100%, var(--case)), 1fr)); }
article { display: grid; grid-row: span 2; grid-template-rows: subgrid; gap: 4px; }
article header { align-self: end; }
q { font-weight: 600; display: block; max-height: 6em; overflow: auto; }
.panels { display: grid; gap: 6px; grid-template-columns: repeat(auto-fit, minmax(140px, 1fr)); }
.panels img { display: block; width: 100%; aspect-ratio: 4/3; object-fit: contain; background: #14171a; }
figcaption b { white-space: nowrap; margin-left: .3em; }
"""

_TEMPLATE = """\
{% macro table(shown) %}
<div class="scroll"><table>
<thead><tr>{% for name in shown.header %}<th scope="col"><bdi>{{ name }}</bdi></th>{% endfor %}</tr></thead>
<tbody>
{% for row in shown.rows %}
<tr><th scope="row"><bdi>{{ row[0] }}</bdi></th>{% for cell in row[1:] %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}
</tbody></table></div>
{% endmacro %}
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{{ sections | join(", ", "title") }}</title>
<style>{{ style | safe }}</style>
</head>
<body>
{% for section in sections %}
{% set number = loop.index %}
<h1><bdi>{{ section.title }}</bdi></h1>
<p class="faint">{{ section.summary }}</p>
{{ table(section.scores) }}
<ul>{% for remark in section.remarks %}<li>{{ remark }}</li>{% endfor %}</ul>
<div class="histograms">
{% set most = section.histograms | map(attribute="counts") | map("max") | max %}
{% for histogram in section.histograms %}
<figure><figcaption><bdi>{{ histogram.title }}</bdi></figcaption>
<div class="bars">
{% for count in histogram.counts %}
<div style="height: {{ (100 * count / most) | round(1) }}%" title="{{ count }}"></div>
{% endfor %}
</div>
<div class="ends faint"><span>0</span><span>expressions by IoU</span><span>1</span></div></figure>
{% endfor %}
</div>
{% for breakdown in section.breakdowns %}
<details{{ " open" if loop.first and breakdown.rows | length <= 12 }}><summary>{{ breakdown.title }}</summary>
{{ table(breakdown) }}
</details>
{% endfor %}
<nav><p>
{% for gallery in section.galleries %}
<a href="#cases-{{ number }}-{{ loop.index }}">{{ gallery.title }}</a>
{% endfor %}
</p></nav>
<p class="faint">The truth is outlined in yellow, and an answer in cyan. Striped pixels are not scored.</p>
{% for gallery in section.galleries %}
<h2 id="cases-{{ number }}-{{ loop.index }}">{{ gallery.title }}</h2>
<p class="faint">{{ gallery.rule }}</p>
<div class="cases" style="--case: {{ 210 * gallery.cases[0].panels | length }}px">
{% for case in gallery.cases %}
<article>
<header><q dir="auto">{{ case.phrase }}</q><small><bdi>{{ case.source }}</bdi></small></header>
<div class="panels">
{% for panel in case.panels %}
<figure><img alt="{{ panel.name }}" src="{{ panel.picture | embedded }}">
<figcaption><bdi>{{ panel.name }}</bdi> <b>{{ panel.value }}</b></figcaption></figure>
{% endfor %}
</div>
</article>
{% endfor %}
</div>
{% endfor %}
{% endfor %}
</body>
</html>
"""


def write_page(path: Path, sections: Sequence[Section]) -> None:
    import jinja2

    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters["embedded"] = _embedded
    page = environment.from_string(_TEMPLATE).render(sections=sections, style=_STYLE)
    # A file's name need not be valid Unicode.
    write_atomically(path, page.encode(errors="backslashreplace"))


def _embedded(picture: Image.Image) -> str:
    encoded = io.BytesIO()
    # Colour at full resolution keeps thin outlines.
    picture.save(encoded, "JPEG", quality=80, subsampling=0)
    return "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()
