"""Valid calls of staging ops."""

import numpy as np
from hypothesis import strategies as st

from teletensor.common import dtypes
from teletensor.server.state.staging import StagingArea
from tests.support.ops.calls.registry import calls_of
from tests.support.ops.harness import Call, Resource, arrays, fresh_state, shapes

INT = (dtypes.INT64,)


@calls_of("Stage", "Unstage", "StagePeek", "StageSize", "StageClear", "StageClose", "StagingAreaHandle")
@calls_of("StageTake", "StageReserve")
def on_an_area_with_one_element(draw, op):
    element = [
        draw(arrays(dtype, draw(shapes())))
        for dtype in draw(st.lists(st.sampled_from(dtypes.ALL), min_size=1, max_size=3))
    ]
    state = fresh_state()
    state.staging_area("", "area", 0, 0).put(element)
    attrs = {
        "dtypes": [value.dtype for value in element],
        "shared_name": "area",
        "capacity": draw(st.sampled_from([0, 2])),
    }
    return Call({"Stage": [element], "StagePeek": [np.int32(0)]}.get(op.name, []), attrs, state)


@calls_of("StageDelete")
def deleting(draw, op):
    return Call([], {"shared_name": draw(st.text(max_size=3))})


@calls_of("StageKeep", "StageConfirm")
def keeping(draw, op):
    number = draw(st.integers(0, 9))
    return Call([Resource(lambda: area_of(number).take(INT, reserve=True)[0])])


def area_of(*numbers, capacity=0, memory_limit=0):
    area = StagingArea("the area")
    area.limit(capacity, memory_limit)
    for number in numbers:
        area.put([np.array(number)])
    return area
