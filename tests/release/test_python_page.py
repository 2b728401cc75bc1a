import re
from dataclasses import replace
from pathlib import Path

import numpy as np
from brains import brain, pose

from icnet_bundle.io import read_labels, read_report, write_image


def test_the_examples_run(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "python.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    template, scan = brain("mni152"), brain(moved_by=pose(shift=(6, 0, 0)))
    write_image("template.nii.gz", template)
    write_image("scan.nii.gz", scan)
    write_image("scan_labels.nii.gz", replace(scan, data=(scan.data > 0).int()))
    names = {}
    for example in re.findall(r"```python\n(.*?)```", page, re.S):
        exec(example.replace('"mni152"', '"template.nii.gz"'), names)

    assert {read_report(folder)["status"] for folder in ("result_fast", "results/scan", "results/classical")} == {"ok"}
    assert (read_labels("labels_on_template.nii.gz").data.bool() == (template.data > 0)).float().mean() > 0.96
    commissure = names["anterior_commissure"]
    assert np.allclose(names["result"].forward.map_points(commissure) - commissure, [6, 0, 0], atol=4)
    assert names["loss"] > 0


def sections(page):
    """The anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_in_the_manual_leads_somewhere():
    root = Path(__file__).parents[2]
    for page in [root / "README.md", *root.glob("docs/*.md")]:
        for name, section in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / name if name else page
            assert target.exists() and (not section or section in sections(target)), f"{page.name}: {name}#{section}"
