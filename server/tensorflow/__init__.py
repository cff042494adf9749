"""Serves TensorFlow's remote eager protocol, on the executor that native sessions use. Only `--tensorflow` imports it.

service     the gRPC methods, and the worker's contexts
callback_server gRPC calls, as callbacks
queues      the order of a call's items and replies
context     one client's handles, and what each item does
functions   registered functions, compiled to bodies
onednn      the plain ops for those that a client has rewritten for oneDNN
lowered     the loops of component functions
nodes       ops: the registry's, and those that only this protocol has
frames      runs bodies, branches and loops
runner      the executor, and which thread runs it
rendezvous  tensors between `_Send` and `RecvTensor`
cluster     calls to other tasks
tensors     values to and from messages
"""
