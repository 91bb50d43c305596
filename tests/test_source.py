"""Rules for the source that neither ruff nor the import check holds."""

import re
from collections import Counter
from pathlib import Path

import vlmkit

FILES = list(Path(vlmkit.__file__).parent.rglob("*.py"))


def test_no_folder_has_more_than_twenty_files():
    assert 1 < max(Counter(file.parent for file in FILES).values()) <= 20


def test_the_product_imports_no_test_library():
    imported = {name for file in FILES for name in re.findall(r"^ *(?:from|import) (\w+)", file.read_text(), re.M)}
    assert "torch" in imported and not imported & {"unittest", "pytest"}
