"""The rows for several workers as one: collectives and Dask arrays."""

import functools

from benchmarks import collectives, dask_arrays
from benchmarks.contenders import DISTRIBUTED, GLOO, OURS_DASK, OURS_GROUP, TELE_GROUP
from benchmarks.row import Entry, Ratio, Row, against
from benchmarks.work import BULK_FLOATS


def on_workers(contender, size, workers):
    return Entry(contender, size, f"{workers} worker{'s' * (workers > 1)}", {"workers": workers})


def summed_ones(count, workers, **_):
    return float(workers) ** count


def all_reduce_row(name, title, count, is_bulk=False):
    entered, ratios = [], []
    for workers in 2, 4:
        *ours, gloo = group = [on_workers(contender, count, workers) for contender in (OURS_GROUP, TELE_GROUP, GLOO)]
        ratios += [against(entry, gloo, f"Time of {entry.label} against gloo", 1) for entry in ours]
        if not is_bulk:
            group.append(Entry(GLOO, count, f"{gloo.variant}, coalesced", gloo.options | {"coalesced": True}))
            ratios.append(against(ours[0], group[-1], f"Time against {group[-1].label}", None))
        entered += group
    return Row(name, title, "ms", summed_ones, entered, ratios, spare_floats=2 * BULK_FLOATS * is_bulk)


def all_reduce_scale_rows():
    def over_bound(times, workers=16):
        return times[on_workers(OURS_GROUP, 1, workers).label] / (2 * (workers - 1) / workers)

    sent, cost = ([on_workers(OURS_GROUP, count, workers) for workers in (4, 16)] for count in (1, 10))
    bound = Ratio("Bytes on 16 workers against 2(n-1)/n", over_bound, at_most=1)
    per_copy = Ratio(
        "Cost per copy on 16 workers against 4",
        lambda times: (times[cost[1].label] / (16 * 15)) / (times[cost[0].label] / (4 * 3)),
    )
    row = functools.partial(Row, is_long=True)
    return [
        row("all_reduce_bytes", "The most that a worker sends of a tensor", "%", summed_ones, sent, [bound]),
        row("all_reduce_client", "The client's processor time per all_reduce", "ms", summed_ones, cost, [per_copy]),
    ]


def data_parallel_row():
    ours, gloo = ([on_workers(contender, 8, workers) for workers in (1, 2)] for contender in (TELE_GROUP, GLOO))
    ratios = [
        Ratio("Speed of two workers against one", lambda times: times[ours[0].label] / times[ours[1].label], 1.6),
        Ratio("The same for DistributedDataParallel", lambda times: times[gloo[0].label] / times[gloo[1].label]),
        against(ours[1], gloo[1], "Time on two against DistributedDataParallel", None),
    ]

    def expected(count, workers):
        return collectives.local_losses(count)

    title = f"A data-parallel step of a PyTorch model, batch {collectives.BATCH:,}"
    return Row("data_parallel", title, "ms", expected, ours + gloo, ratios, tolerance=1e-5)


def dask_row(name, title, expected):
    one, two, peer = on_workers(OURS_DASK, 1, 1), on_workers(OURS_DASK, 1, 2), on_workers(DISTRIBUTED, 1, 2)
    ratios = [
        Ratio("Speed of two workers against one", lambda times: times[one.label] / times[two.label], 1.7),
        Ratio("Speed against dask.distributed", lambda times: times[peer.label] / times[two.label], 1.5),
    ]
    return Row(
        name, title, "ms", lambda *_, **__: expected, [one, two, peer], ratios, 1e-8, spare_floats=8 * BULK_FLOATS
    )


def dask_scale_rows():
    def expected(_, workers, program="gram"):
        return dask_arrays.GRAM_CORNER if program == "gram" else dask_arrays.STENCIL_FACTOR

    few, many = (on_workers(OURS_DASK, 1, workers) for workers in (2, 16))
    cost = against(many, few, "Cost on 16 workers against 2", 1.25)
    sent, ratios = [], []
    for program in "gram", "stencil":
        pair = [Entry(OURS_DASK, 1, f"{program}, {n} workers", {"workers": n, "program": program}) for n in (2, 16)]
        sent += pair
        ratios.append(against(pair[1], pair[0], f"Bytes of {program} on 16 workers against 2", 1.25))
    return [
        Row(
            "dask_client",
            "The client's processor time per chunk of dask_gram",
            "us",
            expected,
            [few, many],
            [cost],
            1e-8,
        ),
        Row("dask_bytes", "The most that a worker sends, of what it holds", "%", expected, sent, ratios, 1e-8),
    ]


ROWS = [
    all_reduce_row("all_reduce", "An all_reduce of 64 MiB", 4, is_bulk=True),
    all_reduce_row("all_reduce_small", "An all_reduce of 200 small tensors", 10),
    data_parallel_row(),
    *all_reduce_scale_rows(),
    dask_row("dask_gram", "Standardizing the columns of 1 GiB, and their Gram matrix", dask_arrays.GRAM_CORNER),
    dask_row("dask_stencil", "A five-point stencil on 1 GiB", dask_arrays.STENCIL_FACTOR),
    *dask_scale_rows(),
]
