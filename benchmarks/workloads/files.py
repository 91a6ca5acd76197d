"""Other programs' files, read in the chunks that they came in."""

from functools import partial

import numpy as np

import outcore as oc
from harness import Target, Workload, workers
from workloads.common import warm_cache

# This is 45 years of daily values on a grid of one degree, or 4 GiB.
DAYS, GRID, CHUNK_DAYS = 16_436, (181, 360), 30


def prepare_temperatures(folder):
    """A third of the cells are land, and have no values."""
    import netCDF4

    rng = np.random.default_rng(0)
    is_land = np.add.outer(*(np.sin(np.arange(size) / 25) for size in GRID)) > 0.4
    with netCDF4.Dataset(folder / "sst.nc", "w") as file:
        for name, size in zip(("time", "lat", "lon"), (DAYS, *GRID), strict=True):
            file.createDimension(name, size)
            file.createVariable(name, "f8", (name,))[:] = np.arange(size)
        file["time"].units = "days since 1979-01-01"
        layout = {"chunksizes": (CHUNK_DAYS, *GRID), "fill_value": np.nan}
        values = file.createVariable("sst", "f4", ("time", "lat", "lon"), **layout)
        for first in range(0, DAYS, CHUNK_DAYS):
            days = np.arange(first, min(first + CHUNK_DAYS, DAYS), dtype="f4")[:, None, None]
            block = 285 + 5 * np.sin(days / 58.13) + rng.random((len(days), *GRID), "f4")
            values[first : first + len(days)] = np.where(is_land, np.nan, block)


def sample_of(climatology):
    return np.nan_to_num(climatology.values[:, ::20, ::20])


def outcore_climatology(trial):
    warm_cache(trial.folder)

    def average():
        sst = oc.open(trial.folder / "sst.nc").to_xarray()
        return sample_of(sst.groupby("time.dayofyear").mean().compute())

    with workers():
        return trial.repeat(average, times=2)


def dask_climatology(chunks, trial, use_flox, **options):
    """These chunks, on Dask's threads with no limit on memory, were the quickest of those tried."""
    import dask
    import xarray as xr

    warm_cache(trial.folder)

    def average():
        with xr.open_dataset(trial.folder / "sst.nc", chunks=chunks) as dataset:
            return sample_of(dataset.sst.groupby("time.dayofyear").mean(**options).compute())

    with dask.config.set(num_workers=2), xr.set_options(use_flox=use_flox):
        return trial.repeat(average, times=2)


WORKLOADS = {
    "climatology": Workload(
        "Mean by day of the year of 4 GiB of NetCDF, in chunks of 30 days",
        prepare_temperatures,
        {
            "outcore": outcore_climatology,
            "xarray with flox": partial(
                dask_climatology, {"time": 1440, "lat": 23}, use_flox=True, method="map-reduce"
            ),
            "xarray": partial(dask_climatology, {"time": -1, "lat": 23}, use_flox=False),
        },
        [Target("xarray with flox", 2), Target("xarray", 2)],
        tolerance=1e-5,
    ),
}
