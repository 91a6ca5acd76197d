"""HDF5, and the formats that are kept in it: NetCDF and MATLAB."""
