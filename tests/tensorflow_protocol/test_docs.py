"""The programs in docs/interop.md run as written, but for their addresses."""

import re

import pytest

import teletensor as tt
from tests.support.helpers import ROOT, script
from tests.support.tensorflow.stock_servers import free_port

pytestmark = pytest.mark.tensorflow

CLIENT, SERVER, SESSION = re.findall(r"```py\n(.*?)```", (ROOT / "docs/interop.md").read_text("utf-8"), re.DOTALL)


def test_both_directions(stock):
    address = f"localhost:{free_port()}"
    with tt.LocalCluster(1, tensorflow=True) as cluster, script(SERVER.replace("localhost:2222", address)):
        with script(CLIENT.replace("localhost:7470", cluster.addresses[0])) as child:
            assert child.communicate()[0].count("[8. 8. 8. 8.]") == 4
        with script(SESSION.replace("a:2222", address).replace("tensorflow://b:2222", stock[0])) as child:
            assert child.communicate()[0].count("[5. 5. 5. 5.]") == 4
