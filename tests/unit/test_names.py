"""Addresses, clusters and device names, as people type them."""

import pytest

from teletensor.client.cluster_spec import cluster_from_environment, tasks_of
from teletensor.common.addresses import parse_address
from teletensor.common.device_names import parse_device_name
from teletensor.errors import InvalidArgumentError


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("/job:worker/replica:0/task:1/device:CPU:0", "/job:worker/replica:0/task:1/device:CPU:0"),
        ("/task:01/job:worker/", "/job:worker/task:1"),
        (" /job:worker // task: 1 ", "/job:worker/task:1"),
        ("/cpu:0", "/device:CPU:0"),
        ("CPU:1", "/device:CPU:1"),
        ("device:cpu:1", "/device:CPU:1"),
        ("cuda:0", "/device:GPU:0"),
        ("cpu", "/device:CPU:*"),
        ("/job:ps/task:*/cpu:*", "/job:ps/device:CPU:*"),
        ("", ""),
    ],
)
def test_device_names(typed, clean):
    assert str(parse_device_name(typed)) == clean


@pytest.mark.parametrize("typed", ["garbage", "/job:9x", "/task:-1", "/cpu:0/cpu:1", "/device:CPU:x", "/task:٣"])
def test_bad_device_names(typed):
    with pytest.raises(InvalidArgumentError, match="not a device name"):
        parse_device_name(typed)


@pytest.mark.parametrize(
    ("typed", "clean", "is_loopback"),
    [
        ("grpc://Host:1/", "host:1", False),
        (" localhost:7470\n", "localhost:7470", True),
        ("[::1]:1", "[::1]:1", True),
        ("127.0.0.9:01", "127.0.0.9:1", True),
        ("0.0.0.0:1", "0.0.0.0:1", False),
        ("[::]:1", "[::]:1", False),
        ("localhost.example:1", "localhost.example:1", False),
    ],
)
def test_addresses(typed, clean, is_loopback):
    assert (str(parse_address(typed)), parse_address(typed).is_loopback) == (clean, is_loopback)


@pytest.mark.parametrize("typed", ["host", ":1", "::1:1", "host:70000", "http://host:1", "unix:/tmp/socket", 7470])
def test_bad_addresses(typed):
    with pytest.raises(InvalidArgumentError, match="host:port"):
        parse_address(typed)


@pytest.mark.parametrize(
    "text", ["a:1,b:2", " a:1 , b:2, ", "a:1\nb:2", '["a:1", "b:2"]', '{"worker": ["a:1", "b:2"]}']
)
def test_the_cluster_variable(text, monkeypatch):
    monkeypatch.setenv("TELETENSOR_CLUSTER", text)
    assert tasks_of(cluster_from_environment()) == {"/job:worker/task:0": ("a", 1), "/job:worker/task:1": ("b", 2)}


@pytest.mark.parametrize(
    ("given", "cause"), [([], "no workers"), (["a:1", "A:1"], "twice"), ({"9": ["a:1"]}, "job"), (3, "list of")]
)
def test_bad_clusters(given, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        tasks_of(given)
