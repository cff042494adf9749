"""Serves TensorFlow's remote eager protocol, on the executor that native sessions use. Only `--tensorflow` imports it.

service          the gRPC methods, and the worker's contexts
callback_server  serves gRPC calls by callbacks
queues           orders a call's items and replies
context          one client's handles, and what each queue item does
functions        registered functions, compiled to bodies
onednn           restores the plain ops that a client has rewritten for oneDNN
lowered          recovers the loops of component functions
nodes            ops: the registry's, and those that only this protocol has
frames           runs bodies, branches and loops
runner           the executor, and which thread runs it
rendezvous       passes tensors from `_Send` to `RecvTensor`
cluster          calls to other tasks
tensors          converts values to and from messages
"""
