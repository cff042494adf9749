"""What the tests of ops and kernels share."""
