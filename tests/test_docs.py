"""The manual's examples run, in order, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT

PAGES = sorted((ROOT / "docs").glob("*.md"))


@pytest.mark.system
@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```" in page.read_text(encoding="utf-8")], ids=lambda page: page.name
)
def test_examples(page):
    Path("examples").symlink_to(ROOT / "examples")
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    blocks = re.findall(
        r"^(<!-- unchecked: .*\n)?```(sh|python)\n((?:.*\n)*?)```", page.read_text(encoding="utf-8"), re.MULTILINE
    )
    for unchecked, language, code in blocks:
        if not unchecked:
            command = ["bash", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
            done = subprocess.run(
                command, env=env, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=300
            )
            assert done.returncode == 0, code + done.stderr


def test_links():
    for page in [ROOT / "README.md", *PAGES]:
        prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
        for target in re.findall(r"\]\(([^)#]+)", prose):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
