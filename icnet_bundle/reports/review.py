"""The review page: one file with a card for each scan. It fetches a scan's slices only when that scan is opened.

Users' text enters it here alone, escaped. The script reads it from the cards, and never makes markup of it.
"""

import base64
import hashlib
import json
from html import escape
from pathlib import Path
from string import Template
from urllib.parse import quote

from ..io import atomic_file
from ..io.batches import PAGE, TEMPLATE_EDGES, TEMPLATE_SLICES, Manifest, Record, slices_path
from ..io.files import json_digest
from ..wording import counted
from .oddness import CELL_PIXELS, Oddness, oddness

HERE = Path(__file__).parent


def write_page(folder: Path, manifest: Manifest, records: list[Record], tally: str, measures: dict[str, str]) -> None:
    """`records` come worst first, and `measures` has the title of each figure."""
    page, style, script = ((HERE / f"review.{ending}").read_text(encoding="utf-8") for ending in ("html", "css", "js"))
    # A browser must not show what it remembers of another template.
    version = f"?{_key(manifest.identity.get('fixed'))}"
    odd = oddness({record.id: record.pictures.matches for record in records})
    text = Template(page).substitute(
        title=escape(f"{counted(len(records), 'scan')} on {Path(manifest.template).name}"),
        tally=escape(tally),
        template=TEMPLATE_SLICES + version,
        edges=TEMPLATE_EDGES + version,
        cell_pixels=CELL_PIXELS,
        oddest='<option value="oddest">oddest first</option>' * bool(odd),
        orders="".join(f'<option value="{key}">{title}</option>' for key, title in measures.items()),
        cards="\n".join(_card(one, manifest.sources[one.id], measures, odd.get(one.id)) for one in records),
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    with atomic_file(folder / PAGE) as partial:
        partial.write_text(text, encoding="utf-8", errors="replace")


def _key(*parts: object) -> str:
    """It starts with a letter, so that a spreadsheet never takes it for a number."""
    return "r" + json_digest(parts)


def _card(record: Record, source: str, measures: dict[str, str], odd: Oddness | None) -> str:
    # A mark belongs to one result, wherever its folder goes, and lapses when the scan is registered differently.
    key, link = _key(record.id, record.identity or source), quote(record.id, errors="replace")
    data = {"id": record.id, "status": record.status, "result": key, "image": source}
    data["measures"] = json.dumps(record.measures)
    name, picture, details = escape(record.id), "", ""
    if thumbnail := record.pictures.thumbnail:
        data["slices"] = f"{slices_path(link)}?{key}"
        picture = f'<img alt="" loading="lazy" src="data:image/jpeg;base64,{escape(thumbnail)}">'
        details = f'<a href="./{link}/qc.png" target="_blank">qc.png</a> · '
    figures = [f"{measures[field]} {value:.3g}" for field, value in record.measures.items() if value is not None]
    if odd:
        data |= {"oddness": str(odd.value), "cell": str(odd.cell)}
        figures.insert(1, f"oddness {odd.value:.2f}")
    attributes = " ".join(f'data-{field}="{escape(value)}"' for field, value in data.items())
    findings = "".join(f"<p>{escape(line)}</p>" for line in (*record.reasons, *record.notes))
    return (
        f'<article {attributes}><button class="open"><b>{name}</b> <output></output> <i>{escape(record.status)}</i>'
        f'{picture}</button><div>{findings}<small title="{escape(source)}">{details}{" · ".join(figures)}</small>'
        "</div></article>"
    )
