"""Other programs' Zarr stores."""
