"""The package, installed away from its checkout, runs the demo."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.needs import missing

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.tools


def run(*command, cwd):
    environ = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "VIRTUAL_ENV")}
    done = subprocess.run(command, cwd=cwd, env=environ, capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr.decode()[-3_000:]
    return done.stdout


@pytest.fixture
def uv():
    beside_python = str(Path(sys.executable).parent)
    return shutil.which("uv", path=beside_python) or shutil.which("uv") or missing("there is no uv")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_and_adds_up(source, uv, tmp_path):
    if source == "wheel":
        run(uv, "build", "--wheel", "--out-dir", tmp_path / "dist", ROOT, cwd=tmp_path)
        [package] = (tmp_path / "dist").glob("*.whl")
    elif shutil.which("git") and (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        missing("this is not a git checkout")
    run(uv, "venv", "--python", sys.executable, tmp_path / "venv", cwd=tmp_path)
    scripts = tmp_path / "venv" / ("Scripts" if os.name == "nt" else "bin")
    run(uv, "pip", "install", "--python", tmp_path / "venv", package, cwd=tmp_path)
    (empty := tmp_path / "empty").mkdir()

    demo = scripts / "homewatch", "demo", "--seconds", "3", "--homes", "20", "--port", "0", "--json"
    summary = json.loads(run(*demo, cwd=empty).splitlines()[-1])
    assert summary["adds_up"]
    assert summary["alarms"] > 0
    assert list(empty.iterdir()) == []
