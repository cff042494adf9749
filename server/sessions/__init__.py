"""One session's streams, peers and lifetime, around its executor."""
