"""Planning a graph within a budget and running it on Dask. Names no particular op."""
