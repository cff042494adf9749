"""Run tensor code on other machines' devices as if they were local."""

from teletensor import array_api, errors
from teletensor.client.clusters.local_cluster import LocalCluster
from teletensor.client.clusters.ray.cluster import RayCluster
from teletensor.client.collectives.functions import all_gather, all_reduce, broadcast, reduce_scatter
from teletensor.client.dispatch.handles import Device
from teletensor.client.dispatch.op_builder import ExecutionEnvironment, Operation, OperationBuilder
from teletensor.client.graphs.graph import Graph, Output
from teletensor.client.monitoring.profile import OpTotal, Profile
from teletensor.client.monitoring.resources import NamedResource
from teletensor.client.monitoring.stats import SessionStats, WorkerStats
from teletensor.client.ndarray.tensor import Tensor
from teletensor.client.session import EagerSession
from teletensor.client.state.checkpoints import load, load_metadata, save
from teletensor.client.state.containers import attach, share
from teletensor.client.state.recovery import recover
from teletensor.client.state.staging_area import StagingArea
from teletensor.client.state.variable import Variable
from teletensor.client.tensor.escapes import GradientWarning
from teletensor.client.tensor.implicit import DownloadWarning
from teletensor.client.transforms.autodiff import grad, stop_gradient, value_and_grad
from teletensor.client.transforms.function import function
from teletensor.client.transforms.trace_warnings import TraceWarning
from teletensor.common.placement import DevicePlacementPolicy, PlacementWarning
from teletensor.common.tls import Tls
from teletensor.protos.tensor_pb2 import RemoteTensorHandle

__all__ = [
    "Device",
    "DevicePlacementPolicy",
    "DownloadWarning",
    "EagerSession",
    "ExecutionEnvironment",
    "GradientWarning",
    "Graph",
    "LocalCluster",
    "NamedResource",
    "OpTotal",
    "Operation",
    "OperationBuilder",
    "Output",
    "PlacementWarning",
    "Profile",
    "RayCluster",
    "RemoteTensorHandle",
    "SessionStats",
    "StagingArea",
    "Tensor",
    "Tls",
    "TraceWarning",
    "Variable",
    "WorkerStats",
    "all_gather",
    "all_reduce",
    "array_api",
    "attach",
    "broadcast",
    "errors",
    "function",
    "grad",
    "load",
    "load_metadata",
    "recover",
    "reduce_scatter",
    "save",
    "share",
    "stop_gradient",
    "value_and_grad",
]
