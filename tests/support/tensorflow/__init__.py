"""What the tests of TensorFlow's protocol share."""
