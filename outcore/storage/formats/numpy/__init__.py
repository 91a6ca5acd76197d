"""NumPy's .npy and .npz files, and SciPy's sparse .npz."""
