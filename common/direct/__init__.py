"""The direct connection: plain sockets that carry what a gRPC call would, for as long as that call stays open.

The call brings the secret that opens a socket, and keeps its other duties: the lease, the keepalive that works while
the GIL is held, and the final status. So losing a socket is never an error. The work just goes on over gRPC.
"""
