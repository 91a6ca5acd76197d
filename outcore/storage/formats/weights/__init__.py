"""The files of trained models: safetensors, transformers' folders and TensorFlow's packages."""
