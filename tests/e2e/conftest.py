import pytest

from tests.support.cli import Cli, cli
from tests.support.servers import servers

__all__ = ["cli", "servers"]


@pytest.fixture(params=["embedded", pytest.param("azure", marks=pytest.mark.servers)])
def stack(request, tmp_path):
    """The command line on the embedded stack, then on the Azure adapters and loopback servers."""
    if request.param == "embedded":
        return Cli(tmp_path)
    return Cli(tmp_path, request.getfixturevalue("servers").environ)
