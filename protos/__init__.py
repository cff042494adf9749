"""The wire protocol. `make protos` generates the Python files from the .proto files beside them."""
