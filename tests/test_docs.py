"""Runs the Python blocks of each page, in order, as one script."""

import re
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    p
    for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if BLOCK.search(p.read_text("utf-8"))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    script = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, script.__name__, script)
    monkeypatch.chdir(tmp_path)
    text = page.read_text("utf-8")
    for block in BLOCK.finditer(text):
        # Padded so that a traceback shows the page's own line.
        code = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        exec(compile(code, page, "exec"), vars(script))
