"""The Python interface works without the imports that a command makes."""

import re
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.slow
def test_the_documented_example_needs_only_its_own_imports(trained, original):
    trained("runs/tiny")
    example = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)[0]
    foreign = f"load_model(open_model({str(original('deepseek_v3'))!r}), torch.device('cpu'))"
    subprocess.run([sys.executable, "-c", f"{example}\n{foreign}"], check=True)
