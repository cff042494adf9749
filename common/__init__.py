"""What client and worker agree on: dtypes, names, errors, encodings and the op set."""
