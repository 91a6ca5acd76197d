"""Parquet and delimited text, whose columns are tensors or labels. pyarrow parses them."""
