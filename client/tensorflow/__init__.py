"""Drives stock TensorFlow servers, for `tensorflow://` addresses. Nothing imports it for a native session.

Such a server only runs a list of ops until one fails. So the rest of a worker's job is done here, behind `transport`:
`intake` reads the stream's batches, `schedule` holds ops back until they can run without blocking, `translation`
rewrites the ops that TensorFlow lacks, and `requests` sends the result and finds out what failed.
"""
