"""`tt.share` and `tt.attach`."""

import numpy as np
import pytest

import teletensor as tt
from teletensor.errors import FailedPreconditionError, NotFoundError
from tests.support.helpers import assert_same, failing


def values_of(variables):
    return {name: variable.numpy().tolist() for name, variable in variables.items()}


def traffic_of(session):
    stats = session.stats()
    return stats.bytes_sent + stats.bytes_received + sum(worker.peer_bytes_sent for worker in stats.workers)


@pytest.mark.parametrize("asynchronous", [True, False])
def test_hundreds_of_tensors_are_shared_and_attached_where_they_lie(connect, cluster, container, asynchronous):
    with tt.EagerSession(cluster, asynchronous=asynchronous) as owner:
        bases = [owner.put(np.zeros(100), device) for device in owner.devices]
        tensors = {f"w{300 - number}": bases[number % 3] + number for number in range(300)}
        traffic, round_trips, held = traffic_of(owner), owner.stats().round_trips, owner.stats().workers[0].bytes
        shared = tt.share(tensors, container)
        assert (traffic_of(owner), owner.stats().workers[0].bytes) == (traffic, held)
        assert owner.stats().round_trips - round_trips == 2 * 3
        tensors["w300"] += 1
        shared["w299"] += np.ones(100)
        assert_same(tensors["w299"], np.ones(100))

    session = connect(cluster.addresses[::-1], token=cluster.token, asynchronous=asynchronous)
    attached = tt.attach(container)
    assert (traffic_of(session), session.stats().round_trips) == (0, 0)
    assert list(attached) == list(tensors)
    assert [it.device for it in attached.values()] == session.devices[::-1] * 100
    for name, value in {"w300": 0.0, "w299": 2.0, "w1": 299.0}.items():
        assert_same(attached[name], np.full(100, value))


def test_views_variables_arrays_and_nests_can_be_shared(either_session, container):
    x = either_session.put(np.arange(6).reshape(2, 3))
    given = {"view": x.T[1], "masked": x[x > 3], "layer": {"variable": tt.Variable(1.5), "array": np.ones(2)}, "n": 7}
    shared = tt.share(given, container)
    shared["view"] += [1, 1]
    expected = {"view": [2, 5], "masked": [4, 5], "layer.variable": 1.5, "layer.array": [1, 1], "n": 7}
    assert values_of(shared) == values_of(tt.attach(container)) == expected
    assert_same(x, np.arange(6).reshape(2, 3))


def test_sharing_again_updates_the_container_as_a_dict(session, container):
    first, second, third = session.devices
    tt.Variable(0, device=third, container=container, shared_name="made")
    old = tt.share({name: session.put(1, first) for name in ("kept", "same", "retyped", "moved")}, container)
    changes = {"new": 5, "same": session.put(2, first), "retyped": [3.0], "moved": session.put(4, second)}
    tt.share(changes | {"kept": old["kept"]}, container)
    attached = tt.attach(container)
    expected = {"made": 0, "kept": 1, "same": 2, "retyped": [3.0], "moved": 4, "new": 5}
    assert list(values_of(attached).items()) == list(expected.items())
    assert (attached["moved"].device, int(old["same"])) == (second, 2)
    for resource in session.list_resources():
        if resource.container == container:
            assert list(tt.attach(container, names=[resource.shared_name])) == [resource.shared_name]
            assert tt.attach(container).keys() == expected.keys()
            session.delete_resource(resource)
            del expected[resource.shared_name]
    with pytest.raises(NotFoundError, match="has no variables"):
        tt.attach(container)


def test_attach_gives_no_part_for_the_whole_and_makes_nothing(session, connect, cluster, container):
    tt.share({"a": session.put(1, "/task:0"), "b": session.put(2, "/task:1")}, container)
    with pytest.raises(NotFoundError, match="no variable 'c'"):
        tt.attach(container, names=["a", "c"])
    with tt.EagerSession(cluster.addresses[:1], token=cluster.token):
        with pytest.raises(NotFoundError, match="only 1 of its 2 variables"):
            tt.attach(container)
        assert values_of(tt.attach(container, names=["a"])) == {"a": 1}
    tt.Variable(0, device="/task:2", container=container, shared_name="a")
    with pytest.raises(FailedPreconditionError, match=r"'a' on each of .*task:2.* and .*task:0"):
        tt.attach(container)


def test_a_bad_share_changes_nothing(session, container):
    tt.share({"a": 1}, container)
    for complaint, more in {
        "division by zero": {"b": failing(session, "/task:1")},
        "1,024 characters": {"b" * 2000: 1},
        "name is a string": {3: 1},
        "Cannot share 'b'": {"b": "text"},
    }.items():
        with pytest.raises(tt.errors.InvalidArgumentError, match=complaint):
            tt.share({"a": 2} | more, container)
    for bad_call in (lambda: tt.share([1], container), lambda: tt.share({}, container), lambda: tt.attach(None)):
        with pytest.raises(tt.errors.InvalidArgumentError):
            bad_call()
    assert values_of(tt.attach(container)) == {"a": 1}
