"""The rows of the report: who does what at which size, the right result, and the ratios that we aim for."""

import itertools

import numpy as np

from benchmarks import formulas, group_rows, loops
from benchmarks.contenders import (
    BARE,
    BARE_APART,
    DASK,
    MONARCH,
    NUMEXPR,
    NUMPY,
    OURS,
    OURS_16,
    OURS_ALL_CORES,
    OURS_APART,
    OURS_GRPC,
    PEERS,
    RAY,
    RGPU,
    TCP_APART,
    TELE,
    TELE_APART,
    TENSORFLOW,
    TENSORFLOW_ON_OURS,
    TORCH,
    TORCH_CPU,
)
from benchmarks.row import Entry, Ratio, Row, against, cost, entries, speed
from benchmarks.work import BULK_FLOATS, BULK_MAXIMUM, LINK_DELAY, NODES, SIDE

FIRST_TOKENS = [262, 3139, 286, 262, 4141, 2066, 13, 383]
MIXTURE_BOUND, FINAL_LOSS = -15.80229, 0.0657173  # As NumPy computes them.
TORCH_TOKENS = {"distilgpt2": FIRST_TOKENS[:4], "SmolLM2": [28, 284, 260, 550]}  # As local torch does.
TORCH_LOSS = 4.72076


def speed_against_best_peer(at_least=None, which=""):
    def compute(times):
        best = min((peer for peer in PEERS if peer in times), key=lambda peer: np.median(times[peer]), default=None)
        return times[best] / times[OURS]

    return Ratio(f"Speed against the best peer {which}".strip(), compute, at_least)


def bulk_row(name, title):
    contenders = OURS, OURS_GRPC, OURS_APART, *PEERS, BARE, BARE_APART, TCP_APART
    entered = [*entries(dict.fromkeys(contenders, BULK_FLOATS)), Entry(NUMPY, BULK_FLOATS, "one copy")]
    ratios = [
        speed(TORCH, 1.5),
        speed_against_best_peer(),
        speed(entered[-1].label),
        speed(BARE, of=OURS_GRPC),
        speed(BARE_APART, of=OURS_APART),
        speed(TCP_APART, 0.8, of=OURS_APART),
        *(speed(peer, 1, of=OURS_APART) for peer in (TORCH, DASK)),
    ]
    return Row(name, title, "GB/s", lambda _: BULK_MAXIMUM, entered, ratios, spare_floats=2 * BULK_FLOATS)


def two_workers_row():
    ours, floor = (
        [Entry(contender, 4, f"{count} at a time", {"workers": count}) for count in (1, 2)]
        for contender in (OURS, NUMPY)
    )
    ratios = [
        Ratio("Speed of two workers against one", lambda times: times[ours[0].label] / times[ours[1].label], 1.8),
        Ratio("The same for two local threads", lambda times: times[floor[0].label] / times[floor[1].label]),
    ]

    def expected(count, workers):
        return [2 / SIDE * 2 ** (count // 2)] * 2

    return Row("two_workers", "Two independent chains of MatMul, per product", "ms", expected, ours + floor, ratios)


def formula_row():
    entered, ratios = [], []
    for formula, goals in [("polynomial", (0.45, None)), ("transcendental", (None, 1))]:
        ours, alone, *floors = (
            Entry(contender, 1, formula, {"formula": formula}) for contender in (OURS_ALL_CORES, OURS, NUMPY, NUMEXPR)
        )
        entered += [ours, alone, *floors]
        for floor, goal in zip(floors, goals, strict=True):
            ratios.append(against(ours, floor, f"Time against {floor.label}", goal))
        ratios.append(against(alone, floors[0], f"Time on one thread against {floors[0].label}", None))

    def expected(_, formula):
        return formulas.expected(formula)

    title = "A formula of three arrays of 128 MiB"
    return Row("formula", title, "ms", expected, entered, ratios, tolerance=1e-12, spare_floats=2 * BULK_FLOATS)


def overlap_row(name, title, contender, products, floats):
    compute, transfer, both = (
        Entry(contender, 1, variant, {"products": products * computes, "floats": floats * transfers})
        for variant, computes, transfers in [("compute", 1, 0), ("upload", 0, 1), ("both", 1, 1)]
    )

    def relative_to(combine):
        return lambda times: times[both.label] / combine(times[compute.label], times[transfer.label])

    def expected(_, products, floats):
        return [2 / SIDE * 2**products, BULK_MAXIMUM if floats else 0]

    ratios = [
        Ratio("Time of both against the sum of each alone", relative_to(np.add)),
        Ratio("Time of both against the longer alone", relative_to(np.maximum)),
    ]
    return Row(name, title, "ms", expected, [compute, transfer, both], ratios, spare_floats=2 * BULK_FLOATS)


def scale_row(name, title):
    few = Entry(OURS, 200_000, "10 thousand", {"length": 10_000})  # Twenty times, since one is too short to time.
    many = Entry(OURS, 1_000_000, "a million", {"length": 1_000_000})
    ratio = Ratio("Cost at a million against 10 thousand", lambda times: times[many.label] / times[few.label])
    return Row(name, title, "us", lambda _, length: length, [few, many], [ratio], is_long=True)


def delay_row(count):
    near = Entry(OURS_GRPC, 1, "no delay", {"ops": count, "delay": 0})
    far = Entry(OURS_GRPC, 1, "delayed", {"ops": count, "delay": LINK_DELAY})
    ratio = Ratio(
        "Round trips beyond the undelayed time",
        lambda times: (times[far.label] - times[near.label]) / (2 * LINK_DELAY),
        at_most=5,
    )
    title = f"{count:,} dependent ops and a read, over {LINK_DELAY * 1e3:.0f} ms of delay each way"
    return Row("delay", title, "ms", lambda _, ops, delay: ops, [near, far], [ratio])


def loop_result(count, loop):
    return loops.run(loop, count, loops.inputs())


def op_cost_row():
    add, *others = (
        Entry(OURS, 30 * loops.LENGTH, variant, {"loop": loop})
        for variant, loop in [
            ("x + y", loops.repeated_add),
            ("x[1:9] + x[2:10]", loops.sliced_add),
            ("x[:i] @ x[:i]", loops.growing_product),
        ]
    )
    ratios = [against(entry, add, f"Cost of {entry.variant} against x + y", 3) for entry in others]
    title = "Processor time of client and worker together, per op"
    return Row("op_cost", title, "us", loop_result, [add, *others], ratios, tolerance=1e-9)


def slice_loops_row():
    pairs = [
        [Entry(contender, 3 * loops.LENGTH, loop.__name__, {"loop": loop}) for contender in (OURS, NUMPY)]
        for loop in (loops.operators, loops.functions, loops.methods, loops.elements)
    ]
    ratios = [against(ours, floor, f"Time against NumPy, with {ours.variant}", 12) for ours, floor in pairs]
    title = "Loops over slices of ever new lengths, per iteration"
    return Row("slice_loop", title, "us", loop_result, [*itertools.chain(*pairs)], ratios, tolerance=1e-9)


def against_local_torch(entered, at_most):
    """`entered` begins with the local CPU's entry."""
    return [
        against(entry, entered[0], f"Time of {entry.label} against local", at_most if entry.contender != RGPU else None)
        for entry in entered[1:]
    ]


def torch_generate_row():
    entered, ratios = [], []
    for model in TORCH_TOKENS:
        group = [Entry(contender, 32, model, {"model": model}) for contender in (TORCH_CPU, TELE, TELE_APART, RGPU)]
        entered += [*group, Entry(TELE, 32, f"{model}, the client's own", {"model": model, "client_only": True})]
        ratios += against_local_torch(group, 1.3)
    title = "transformers' generate, per token"
    return Row("torch_generate", title, "ms", lambda _, model, **__: TORCH_TOKENS[model], entered, ratios)


def torch_step_row():
    entered = entries(dict.fromkeys([TORCH_CPU, TELE, TELE_APART, RGPU], 20))
    near, far = (
        Entry(TELE, 50, f"every tenth loss, {variant}", {"read_every": 10, "delay": delay})
        for variant, delay in [("no delay", 0), ("delayed", LINK_DELAY)]
    )
    ratios = [*against_local_torch(entered, 1.3), against(far, near, "Time with 20 ms of delay each way", 1.2)]
    title = "An AdamW step of a small transformer, and a read of its loss"
    return Row("torch_step", title, "ms", lambda *_, **__: TORCH_LOSS, [*entered, near, far], ratios, tolerance=1e-3)


STOCK_CLIENT = speed(TENSORFLOW, 1, of=TENSORFLOW_ON_OURS)
MONARCH_HOP = Entry(MONARCH, 1000, "actor to actor")
TORCH_READ = Entry(TORCH, 500, "by reference", {"by_reference": True})

# Slow contenders get smaller counts, so that no turn takes much more than half a second.
ROWS = [
    Row(
        "chain",
        "A chain of small adds and one read, per op",
        "us",
        float,
        entries({OURS: 100_000, TENSORFLOW: 3000, TORCH: 1000, MONARCH: 4000, RAY: 400, DASK: 100, NUMPY: 100_000})
        + entries({TENSORFLOW_ON_OURS: 3000}),
        [speed(TENSORFLOW, 50), speed(MONARCH, 12), cost(NUMPY), STOCK_CLIENT],
    ),
    op_cost_row(),
    slice_loops_row(),
    Row(
        "add_and_read",
        "One add, then read it",
        "us",
        lambda count, **_: count,
        [
            *entries({OURS: 1000, TENSORFLOW: 500, TORCH: 500, MONARCH: 300, RAY: 200, DASK: 50, BARE: 1000}),
            TORCH_READ,
            Entry(TENSORFLOW_ON_OURS, 500),
        ],
        [
            speed_against_best_peer(2),
            speed(TORCH, 4),
            speed(TORCH_READ.label),
            speed(TENSORFLOW),
            cost(BARE),
            STOCK_CLIENT,
        ],
    ),
    Row(
        "bounce",
        "A value bouncing between two workers, per hop",
        "us",
        float,
        [
            *entries({OURS: 1000, TENSORFLOW: 500, TORCH: 500, RAY: 300, DASK: 60, BARE: 1000}),
            MONARCH_HOP,
            Entry(TENSORFLOW_ON_OURS, 500),
        ],
        [
            speed_against_best_peer(3, "whose client issues each hop"),
            speed(TORCH, 4),
            speed(MONARCH_HOP.label),
            cost(BARE),
            STOCK_CLIENT,
        ],
    ),
    bulk_row("upload", "256 MiB up"),
    bulk_row("download", "256 MiB down"),
    bulk_row("worker_to_worker", "256 MiB worker to worker"),
    Row(
        "stage",
        "A small element through Stage and Unstage",
        "us",
        lambda _: 1,
        entries({OURS: 2000, TENSORFLOW: 1500}),
        [speed(TENSORFLOW)],
    ),
    Row("update", "A variable update", "us", float, entries({OURS: 10_000, TENSORFLOW: 4000}), [speed(TENSORFLOW)]),
    Row(
        "start_up",
        "A fresh interpreter's import, two workers and a first result",
        "s",
        lambda _: 2,
        entries({OURS: 1, TENSORFLOW: 1}),
        [speed(TENSORFLOW, 3)],
        is_long=True,
    ),
    Row(
        "matmul",
        f"A {SIDE} x {SIDE} MatMul",
        "ms",
        lambda count: 2 / SIDE * 2**count,
        entries({OURS: 3, NUMPY: 3}),
        [cost(NUMPY, 1.05)],
    ),
    formula_row(),
    two_workers_row(),
    overlap_row("overlap", "A MatMul on a worker, and 256 MiB up to it", OURS, 1, BULK_FLOATS),
    overlap_row("overlap_on_slow_link", "Two MatMuls, and 16 MiB up a slow link", OURS_GRPC, 2, 4 << 20),
    scale_row("long_chain", "A chain of small adds by its length, per op"),
    scale_row("live_tensors", "The same with every result kept, per op"),
    Row(
        "many_workers",
        "A chain of small adds on each worker, issued in turn, per op",
        "us",
        float,
        entries({OURS: 64_000, OURS_16: 64_000}),
        [Ratio("Cost at 16 workers against 2", lambda times: times[OURS_16] / times[OURS])],
    ),
    Row(
        "idle",
        "An idle worker's share of a core, with a session open",
        "%",
        lambda _: 1,
        entries({OURS: 5}),
        [Ratio("Percent of a core", lambda times: times[OURS] * 100, at_most=1)],
        is_long=True,
    ),
    delay_row(10_000),
    Row(
        "graph",
        f"A graph of {NODES:,} small adds and a read, per node",
        "us",
        float,
        entries({OURS: 50 * NODES, NUMPY: 50 * NODES}),
        [cost(NUMPY)],
    ),
    Row(
        "gpt2",
        "distilgpt2 over two workers, per token",
        "ms",
        lambda _: FIRST_TOKENS,
        entries({OURS: 40, NUMPY: 40}),
        [cost(NUMPY)],
    ),
    Row(
        "mixture",
        "GaussianMixture on digits",
        "ms",
        lambda _: MIXTURE_BOUND,
        entries({OURS: 1, NUMPY: 1}),
        [cost(NUMPY)],
        tolerance=1e-5,
    ),
    Row(
        "training",
        "A traced training step, 64-256-10, batch 512",
        "us",
        lambda _: FINAL_LOSS,
        entries({OURS: 500, NUMPY: 500}),
        [cost(NUMPY)],
        tolerance=1e-5,
    ),
    Row(
        "torch_chain",
        "A chain of small adds in PyTorch and one read, per op",
        "us",
        float,
        entries({TELE: 30_000, RGPU: 2000, TORCH_CPU: 100_000}),
        [speed(RGPU, 15, of=TELE)],
    ),
    Row(
        "torch_item",
        "One add in PyTorch, then .item()",
        "us",
        float,
        entries({TELE: 500, RGPU: 500, TORCH_CPU: 10_000}),
        [speed(RGPU, 2, of=TELE)],
    ),
    torch_generate_row(),
    torch_step_row(),
    *group_rows.ROWS,
]
