import importlib
import re
import runpy
from multiprocessing import resource_tracker

import numpy as np
import pytest
import scipy.special

from tests.support.helpers import ROOT, environment, process


def run_example(name, cluster):
    with process(str(ROOT / "examples" / name), env=environment(cluster)) as child:
        output = child.communicate()[0]
    assert child.returncode == 0
    return output


def test_the_digits_network_has_the_losses_of_gradients_by_hand(session):
    digits = runpy.run_path(str(ROOT / "examples" / "digits.py"))
    (images, labels), _ = digits["load"]()
    targets, expected = np.eye(10, dtype="float32")[labels], []
    (w1, b1), (w2, b2) = layers = digits["initial_layers"]()
    remote = [[session.put(array, session.devices[at]) for array in layer] for at, layer in enumerate(layers)]
    for x, y in list(zip(np.split(images, 14), np.split(targets, 14), strict=True)) * 5:
        expected.append(digits["cross_entropy"](layers, x, y))
        hidden = np.maximum(x @ w1 + b1, 0)
        d_logits = (scipy.special.softmax(hidden @ w2 + b2, axis=1) - y) / len(y)
        d_hidden = d_logits @ w2.T * (hidden > 0)
        for array, gradient in (
            (w1, x.T @ d_hidden),
            (b1, d_hidden.sum(0)),
            (w2, hidden.T @ d_logits),
            (b2, d_logits.sum(0)),
        ):
            array -= digits["RATE"] * gradient

    losses = list(digits["train"](remote, session.put(images), session.put(targets, session.devices[1]), epochs=5))
    np.testing.assert_allclose(losses, np.reshape(expected, (5, 14)).mean(axis=1), rtol=1e-4)
    assert losses[-1] < losses[0] / 4


@pytest.mark.slow
def test_the_digits_demo_reports_its_results(cluster):
    output = run_example("digits.py", cluster)
    assert float(re.search(r"Test accuracy: ([\d.]+)%", output)[1]) >= 95
    assert re.search(r"Ops per second: [\d,]+", output)
    # Each step sends one batch of activations forward, and their gradient back.
    assert f"Worker to worker: {30 * 14 * 2 * 100 * 128 * 4:,} bytes" in output


@pytest.mark.slow
def test_scikit_learn_trains_without_downloading_the_images(cluster):
    output = run_example("scikit_learn.py", cluster)
    assert "Principal components: <Tensor float64" in output
    assert float(re.search(r"Test accuracy: ([\d.]+)%", output)[1]) >= 95
    downloaded, images = (int(count.replace(",", "")) for count in re.findall(r"\d+,[\d,]+", output))
    assert downloaded < images / 4


@pytest.mark.slow
def test_the_dask_example_moves_only_partial_results(cluster, capsys):
    dask = pytest.importorskip("dask")
    example = runpy.run_path(str(ROOT / "examples" / "larger_than_memory.py"))
    example["main"](cluster, rows=40_000)
    output = capsys.readouterr().out
    with dask.config.set(scheduler="sync"):
        variances = np.linalg.eigvalsh(np.corrcoef(example["readings"](40_000).compute().T))
    assert f"explain {variances[-3:].sum() / 32:.0%} of" in output
    assert int(re.search(r"between workers: ([\d,]+)\. Bytes downloaded: 8\.", output)[1].replace(",", "")) < 30_000


@pytest.fixture
def example(monkeypatch):
    """Imports an example by a name that the processes it spawns can import too."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    yield importlib.import_module
    # The first spawn starts multiprocessing's helper process, which would stay until this one exits.
    resource_tracker._resource_tracker._stop()


@pytest.mark.slow
def test_two_trainer_processes_share_variables(example, cluster, capsys):
    example("parameter_server").main(cluster)
    steps, error = re.findall(r": ([\d.]+)", capsys.readouterr().out)
    assert int(steps) == 600
    assert float(error) < 1e-3


@pytest.mark.slow
def test_a_producer_process_feeds_the_trainer(example, cluster, capsys):
    example("input_pipeline").main(cluster)
    batches, first_loss, last_loss, sent = map(float, re.findall(r"[\d.]+", capsys.readouterr().out))
    assert (batches, sent) == (200, 64)
    assert first_loss > 1
    assert last_loss < 1e-3


def test_data_parallel_training_has_the_losses_of_one_worker(cluster, capsys):
    runpy.run_path(str(ROOT / "examples" / "data_parallel.py"))["main"](cluster)
    output = capsys.readouterr().out
    assert float(re.search(r"Loss on 3 devices: from 0.6931 to ([\d.]+)", output)[1]) < 0.2
    assert output.count(": True\n") == 2


@pytest.mark.slow
def test_the_shallow_water_model_prints_what_it_does_with_numpy(session, capsys, tmp_path):
    pytest.importorskip("matplotlib")
    source, printed = (ROOT / "examples" / "shallow_water.py").read_text("utf-8"), []
    for text in source, source.replace("import teletensor.numpy as np", "import numpy as np"):
        exec(text, names := {"__name__": "example"})
        names["main"](tmp_path / "plot.png", 40)
        names["plt"].close()
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1]
    assert printed[0].count("volume kept: True") == 5
    assert (tmp_path / "plot.png").stat().st_size > 10_000
    assert session.stats().bytes_received < 2 * 40 * 40 * 8 + 200
