"""Stubs of the gRPC API, written by scripts/generate_stubs.sh."""
