import operator
from types import SimpleNamespace

import numpy as np

from teletensor.common.references import count_references


def test_it_counts_each_holder_once():
    holder = SimpleNamespace(value=np.zeros(3))
    assert count_references(getattr, holder, "value") == 1
    items, view = [holder.value], holder.value[1:]
    assert count_references(getattr, holder, "value") == count_references(operator.getitem, items, 0) == 3
    del view
    assert count_references(operator.getitem, {0: items.pop()}, 0) == 2
