"""Programs that `.ci/run` installs into `.tools/azure`, or else the user's own."""

import os
import shutil
import subprocess
from pathlib import Path

from tests.support.needs import missing

ROOT = Path(__file__).parents[2]
PREFIX = ROOT / ".tools" / "azure"


def run_tool(name, *arguments, cwd=ROOT):
    environ = os.environ | {"DOTNET_CLI_TELEMETRY_OPTOUT": "1"}
    if program := shutil.which(name, path=PREFIX / "bin"):
        environ |= {"CONDA_PREFIX": str(PREFIX), "DOTNET_ROOT": str(PREFIX / "lib" / "dotnet")}
    elif not (program := shutil.which(name)):
        missing(f"{name} is not on the PATH; .ci/run installs it")
    return subprocess.run(
        [program, *arguments], cwd=cwd, env=environ, capture_output=True, encoding="utf-8"
    )
