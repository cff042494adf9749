import re
import runpy

import numpy as np

from tests.support import ROOT, environment, process


def run_example(name, cluster):
    with process(str(ROOT / "examples" / name), env=environment(cluster)) as child:
        output = child.communicate()[0]
    assert child.returncode == 0
    return output


def test_the_digits_network_has_numpys_losses(session):
    digits = runpy.run_path(str(ROOT / "examples" / "digits.py"))
    training, _ = digits["load"]()

    def losses(place):
        return list(digits["train"](digits["Network"](place), *training, epochs=5))

    remote = losses(lambda value, layer: session.put(value, session.devices[layer]))
    np.testing.assert_allclose(remote, losses(lambda value, _: value), rtol=1e-4)
    assert remote[-1] < remote[0] / 4


def test_the_digits_demo_reports_its_results(cluster):
    output = run_example("digits.py", cluster)
    assert float(re.search(r"Test accuracy: ([\d.]+)%", output)[1]) >= 95
    assert re.search(r"Ops per second: [\d,]+", output)
    # Each step sends one batch of activations forward, and their gradient back.
    assert f"Worker to worker: {30 * 14 * 2 * 100 * 128 * 4:,} bytes" in output
