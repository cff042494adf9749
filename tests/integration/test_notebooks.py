"""How sessions and tensors show in a notebook."""

import re

import numpy as np

import teletensor as tt
from tests.support.helpers import eventually


def cells(shown):
    return re.findall(r"<(?:td[^>]*|p|pre)>([^<]*)", shown._repr_html_())


def test_tensors_show_their_values_only_if_those_are_ready(session, cluster, container):
    where = [str(session.devices[0]), cluster.addresses[0]]
    x, variable = session.put(np.ones((512, 2), "float32")), tt.Variable(np.int8([1, 2]))
    (stuck,) = session.execute("Unstage", dtypes=["int64"], container=container)
    assert cells(x)[:5] == ["float32", "(512, 2)", "4.0 KiB", *where]
    assert cells(x[0])[:3] == ["float32", "(2,)", "8 bytes"]
    assert cells(variable)[:5] == ["int8", "(2,)", "2 bytes", *where]
    assert cells(stuck)[:2] == cells(stuck[:1])[:2] == ["int64", "not known yet"]
    assert cells(stuck)[-1].startswith("The value is not ready")
    eventually(lambda: cells(variable)[-1] == "[1 2]" and cells(x[0])[-1] == "[1. 1.]", "the values show")
    session.execute("Stage", [np.int64([1])], container=container)


def test_a_traced_tensor_is_left_to_repr(session):
    shown = []
    tt.function(lambda x: shown.append(x._repr_html_()) or -x)(session.put(1))
    assert shown == [None]


def test_a_session_shows_its_devices_and_whether_it_is_closed(cluster):
    with tt.EagerSession(cluster) as session:
        x = session.put(1) + 1
        assert cells(session)[:4] == [str(session.devices[0]), cluster.addresses[0], "connected", "1"]
    assert cells(session)[2] == "closed"
    assert re.search("has no value.*closed", cells(x)[-1])
