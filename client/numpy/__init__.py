"""What `teletensor.numpy` is made of."""
