"""Print the dependencies that the function app needs on Azure, for `make requirements`."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text("utf-8"))
for requirement in project["project"]["dependencies"]:
    if re.split(r"[^\w.-]", requirement)[0] not in project["tool"]["homewatch"]["not-deployed"]:
        print(requirement)
