"""Tensors inside xarray's objects: computing, joining and saving them. This imports no `Tensor`."""
