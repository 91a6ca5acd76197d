"""TensorFlow's quantized arithmetic."""
