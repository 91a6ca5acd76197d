"""`QuantizedTensor`, its ops, and the job that quantizes a whole model."""
