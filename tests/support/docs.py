"""Reads the examples in the documentation."""

import re

from tests.support.helpers import ROOT


def blocks_of(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def code_of(page):
    return "\n".join(blocks_of(page))
