"""Who takes part."""

import contextlib
import importlib.metadata
from dataclasses import dataclass

OURS = "teletensor"
OURS_GRPC, OURS_APART, OURS_16 = "teletensor on gRPC only", "teletensor over veth", "teletensor with 16 workers"
PEERS = TENSORFLOW, TORCH, MONARCH, RAY, DASK = "TensorFlow", "torch RPC", "Monarch", "Ray", "Dask"
TENSORFLOW_ON_OURS = "TensorFlow's client on our workers"
BARE, BARE_APART, NUMPY = "bare gRPC", "bare gRPC over veth", "local NumPy"
OURS_ALL_CORES, NUMEXPR = "teletensor on every core", "numexpr"
OURS_GROUP, TELE_GROUP, GLOO = "our collectives", "collectives on tele", "gloo"
OURS_DASK, DISTRIBUTED = "teletensor.dask", "dask.distributed"
TCP_APART = "bare TCP over veth"
TELE, TELE_APART, RGPU, TORCH_CPU = "tele", "tele on separate cores", "rgpu", "local torch"


@dataclass(frozen=True)
class Contender:
    key: str  # For the command line.
    factory: str
    packages: tuple[str, ...]  # Any one of them will do.
    polls: bool = False  # While idle.
    needs_veth: bool = False

    def version(self):
        """None unless it is installed."""
        for package in self.packages:
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                return f"{package} {importlib.metadata.version(package)}"
        return None


CONTENDERS = {
    OURS: Contender("ours", "benchmarks.ours:on_loopback", ("teletensor",)),
    OURS_GRPC: Contender("ours-grpc", "benchmarks.ours:on_grpc_only", ("teletensor",)),
    OURS_APART: Contender("ours-veth", "benchmarks.ours:over_veth", ("teletensor",), needs_veth=True),
    OURS_16: Contender("ours-16", "benchmarks.ours:with_16_workers", ("teletensor",)),
    OURS_ALL_CORES: Contender("ours-cores", "benchmarks.ours:on_every_core", ("teletensor",)),
    TENSORFLOW: Contender(
        "tensorflow", "benchmarks.peers.tensorflow:on_its_own_servers", ("tensorflow-cpu", "tensorflow")
    ),
    TENSORFLOW_ON_OURS: Contender(
        "tensorflow-on-ours", "benchmarks.peers.tensorflow:on_our_workers", ("tensorflow-cpu", "tensorflow")
    ),
    TORCH: Contender("torch", "benchmarks.peers.torch_rpc:TorchRpc", ("torch",), polls=True),
    MONARCH: Contender("monarch", "benchmarks.peers.monarch:Monarch", ("torchmonarch",)),
    RAY: Contender("ray", "benchmarks.peers.ray:Ray", ("ray",), polls=True),
    DASK: Contender("dask", "benchmarks.peers.dask:Dask", ("distributed",), polls=True),
    BARE: Contender("grpc", "benchmarks.bare_grpc:on_loopback", ("grpcio",)),
    BARE_APART: Contender("grpc-veth", "benchmarks.bare_grpc:over_veth", ("grpcio",), needs_veth=True),
    TCP_APART: Contender("tcp-veth", "benchmarks.bare_tcp:BareTcp", ("numpy",), needs_veth=True),
    NUMPY: Contender("numpy", "benchmarks.local_numpy:LocalNumpy", ("numpy",)),
    NUMEXPR: Contender("numexpr", "benchmarks.formulas:Numexpr", ("numexpr",)),
    TELE: Contender("tele", "benchmarks.torch_programs:on_tele", ("torch",)),
    TELE_APART: Contender("tele-apart", "benchmarks.torch_programs:on_tele_apart", ("torch",)),
    OURS_GROUP: Contender("ours-collectives", "benchmarks.collectives:OnWorkers", ("teletensor",)),
    TELE_GROUP: Contender("tele-collectives", "benchmarks.collectives:OnTele", ("torch",)),
    GLOO: Contender("gloo", "benchmarks.collectives:Gloo", ("torch",)),
    OURS_DASK: Contender("ours-dask", "benchmarks.dask_arrays:OnWorkers", ("dask",)),
    DISTRIBUTED: Contender("distributed", "benchmarks.dask_arrays:Distributed", ("distributed",), polls=True),
    RGPU: Contender("rgpu", "benchmarks.torch_programs:on_rgpu", ("rgpu",)),
    TORCH_CPU: Contender("torch-cpu", "benchmarks.torch_programs:on_the_cpu", ("torch",)),
}
