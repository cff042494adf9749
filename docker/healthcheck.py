"""Exits with 0 if the worker in this container is serving."""

import sys

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

with grpc.insecure_channel("127.0.0.1:7470", [("grpc.enable_http_proxy", 0)]) as channel:
    reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=3)
sys.exit(reply.status != reply.SERVING)
