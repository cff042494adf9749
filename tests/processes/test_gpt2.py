"""Downloads distilgpt2, some 350 MB, and needs the extra `gpt2`."""

import runpy

import pytest

import teletensor as tt
from tests.support.helpers import ROOT, process
from tests.support.ops import harness

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
EXAMPLE = str(ROOT / "examples" / "gpt2.py")


def test_the_text_begins_as_it_should():
    with process(EXAMPLE, "--tokens", "8", "--workers", "3", "--device", harness.FLAG) as child:
        output = child.communicate()[0]
    assert child.returncode == 0
    assert output.startswith("The capital of France is the capital of the French Republic. The\n")


def test_only_activations_and_tokens_travel():
    gpt2 = runpy.run_path(EXAMPLE)
    path, folder = gpt2["download"]()
    with tt.LocalCluster(2, [harness.FLAG], data_dir=folder) as cluster, tt.EagerSession(cluster) as session:
        model = gpt2["load"](path, session.devices)
        assert list(model.generate([464, 3139, 286, 4881, 318], 8)) == [262, 3139, 286, 262, 4141, 2066, 13, 383]
        stats = session.stats()
    assert stats.bytes_sent + stats.bytes_received < 30_000  # Most of it is the list of the file's tensors.
    assert [worker.peer_bytes_sent for worker in stats.workers] == [(5 + 7) * 768 * 4, 8 * 768 * 4]
    assert all(worker.bytes > 80 << 20 for worker in stats.workers)
