"""Addresses, clusters and device names, as people type them."""

import json

import pytest

from teletensor.client.clusters.cluster_spec import cluster_from_environment, tasks_of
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


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        *[(typed, ": it has no port") for typed in ("host", "10.0.0.1:", "grpc://host", "[::1]")],
        *[(typed, ": it has no host") for typed in (":1", "7470")],
        *[(typed, ": an IPv6 host goes in brackets") for typed in ("::1:1", "fd00:0:0:0:0:0:0:1:7470")],
        ("host:70000", ": its port is past 65535"),
        ("http://host:1", ": only grpc:// may come before the host"),
        *[(typed, "") for typed in ("unix:/tmp/socket", "$HOST:1", "", 7470)],
    ],
)
def test_bad_addresses(typed, cause):
    with pytest.raises(InvalidArgumentError, match=f"is not an address{cause}. Write host:port"):
        parse_address(typed)


@pytest.fixture
def tasks_in(monkeypatch):
    """The addresses by task that these variables give, in order. None stands for a local cluster."""

    def read(**variables):
        for name in ("TELETENSOR_CLUSTER", "TF_CONFIG"):
            monkeypatch.setenv(name, variables.get(name, ""))
        cluster = cluster_from_environment()
        return cluster and [(task, str(address)) for task, address in tasks_of(cluster).items()]

    return read


TWO_WORKERS = [("/job:worker/task:0", "a:1"), ("/job:worker/task:1", "b:2")]
CONFIG = {"cluster": {"worker": ["a:1", "b:2"]}, "task": {"type": "worker", "index": 1}}
CONFIGS = [
    json.dumps(CONFIG),
    json.dumps(CONFIG, indent=2).replace("\n", "\r\n"),
    json.dumps(CONFIG | {"job": json.dumps({"args": ["--fast"]}), "environment": "cloud", "trial": None}),
    '{"cluster": {"worker": ["grpc://a:1", " B:2 "], "ps": []}}',
    '{"cluster": {"worker": "a:1,b:2"}}',
    '{"cluster": {"worker": {"1": "b:2", "0": "a:1"}}}',
    '{"cluster": ["a:1", "b:2"]}',
]
LISTS = ["a:1,b:2", " a:1 , b:2, ", "a:1 b:2", "a:1\r\nb:2", "a:1;b:2", '"a:1", "b:2"', '[ "a:1", "b:2" ]']
LISTS += ['{"worker": ["a:1", "b:2"]}', '{"worker": {"0": "a:1", "1": "b:2"}}']
WRAPPINGS = ["{}", "'{}'", '"{}"', "\ufeff{}\r\n"]


@pytest.mark.parametrize("text", LISTS)
def test_the_cluster_variable(text, tasks_in):
    for wrapping in WRAPPINGS:
        assert tasks_in(TELETENSOR_CLUSTER=wrapping.format(text), TF_CONFIG="not read") == TWO_WORKERS


@pytest.mark.parametrize("text", CONFIGS)
def test_tf_config(text, tasks_in):
    for wrapping in WRAPPINGS:
        assert tasks_in(TF_CONFIG=wrapping.format(text)) == TWO_WORKERS


def test_every_job_keeps_its_name_its_place_and_its_indices(tasks_in):
    jobs = {"chief": ["c:1"], "worker": {"10": "w:10", "2": "w:2"}, "ps": ["[fd00::1]:1"], "evaluator": ["e:1"]}
    assert tasks_in(TF_CONFIG=json.dumps({"cluster": jobs, "task": {"type": "chief", "index": 0}})) == [
        ("/job:chief/task:0", "c:1"),
        ("/job:worker/task:2", "w:2"),
        ("/job:worker/task:10", "w:10"),
        ("/job:ps/task:0", "[fd00::1]:1"),
        ("/job:evaluator/task:0", "e:1"),
    ]
    assert tasks_in(TELETENSOR_CLUSTER='{"cluster": ["a:1"]}') == [("/job:cluster/task:0", "a:1")]


@pytest.mark.parametrize("text", ["[::1]:1,[::1]:2", '["[::1]:1", "[::1]:2"]'])
def test_an_ipv6_address_is_not_taken_for_a_list(text, tasks_in):
    assert [address for _, address in tasks_in(TELETENSOR_CLUSTER=text)] == ["[::1]:1", "[::1]:2"]


@pytest.mark.parametrize("text", ["", " \n", '""', "{}", '{"cluster": {}}', '{"cluster": null, "task": {}}'])
def test_variables_that_name_no_cluster(text, tasks_in, caplog):
    assert tasks_in(TELETENSOR_CLUSTER="''", TF_CONFIG=text) is None
    assert not caplog.messages


@pytest.mark.parametrize("key", ["task", "worker", "Cluster"])
def test_a_tf_config_without_a_cluster_means_local_workers_and_says_so(key, tasks_in, caplog):
    assert tasks_in(TF_CONFIG=json.dumps({key: {}})) is None
    assert caplog.messages == [f"""TF_CONFIG has no "cluster", only ['{key}'], so it is ignored."""]


@pytest.mark.parametrize(
    ("variable", "text", "cause"),
    [
        ("TELETENSOR_CLUSTER", "a:1,b", "'b' is not an address: it has no port"),
        ("TELETENSOR_CLUSTER", ",", "no workers"),
        ("TELETENSOR_CLUSTER", "[]", "no workers"),
        ("TELETENSOR_CLUSTER", "[host:1, host:2]", "not valid JSON.*In a shell, put it all in single quotes"),
        ("TELETENSOR_CLUSTER", str(["a:1", "b:2"]), "not valid JSON.*double quotes"),
        ("TELETENSOR_CLUSTER", json.dumps(CONFIG), "The job 'cluster' needs distinct task indices"),
        pytest.param("TELETENSOR_CLUSTER", "[" * 100_000, "not valid JSON", id="deep"),
        ("TF_CONFIG", "{cluster: {worker: [a:1]}}", "not valid JSON.*In a shell, put it all in single quotes"),
        ("TF_CONFIG", str(CONFIG), "not valid JSON.*json.dumps"),
        ("TF_CONFIG", json.dumps(json.dumps(CONFIG)), "not valid JSON.*column 2 .*plain double quotes"),
        ("TF_CONFIG", '{"cluster": {"worker": ["a:1",]}}', "not valid JSON.*no trailing commas"),
        ("TF_CONFIG", '{"cluster": {"worker": ["a:1"]}', "not valid JSON.*column 32"),
        ("TF_CONFIG", "config.json", "'config.json' is not valid JSON"),
        ("TF_CONFIG", '["a:1"]', "must be a JSON object"),
        ("TF_CONFIG", '{"cluster": {"worker": ["a:1"], "ps": ["a:1"]}}', "a:1 is in the cluster twice"),
    ],
)
def test_a_bad_variable_is_named_with_the_cause(variable, text, cause, tasks_in):
    with pytest.raises(InvalidArgumentError, match=f"^In {variable}: .*{cause}"):
        tasks_in(**{variable: text})


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ([], "no workers"),
        (["a:1", "A:1"], "twice"),
        (["a:0"], "the port that it logged"),
        ({"9": ["a:1"]}, "job"),
        ({"worker": {"first": "a:1"}}, "task indices"),
        ({"worker": {-1: "a:1"}}, "task indices"),
        ({"worker": {"1": "a:1", "01": "b:2"}}, "distinct"),
        (3, "list of"),
    ],
)
def test_bad_clusters(given, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        tasks_of(given)
