"""TensorFlow's frozen graphs as lazy tensors, without TensorFlow."""
