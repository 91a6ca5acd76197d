"""The leading modes (EOFs) of a monthly field with gaps, from NetCDF to a store for xarray.

    python climate_modes.py "sst/*.nc" -o modes.zarr [--key sst] [--memory 512MiB]

The field has the dimensions time, lat and lon. Cells that are mostly missing, such as land, are
left out. Any other gap counts as normal for its month. It needs the netcdf extra.
"""

import argparse
from pathlib import Path

import dask
import numpy as np
import xarray as xr

import outcore as oc


def find_modes(field: xr.DataArray, count: int, output: Path) -> None:
    field = field.transpose("time", "lat", "lon")
    months = field.time.dt.month.values - 1
    values = field.data.reshape(len(months), -1)
    is_ocean = (np.isnan(values).mean(0) < 0.5).compute()
    ocean = values[:, is_ocean].astype("float64")
    sums, numbers = (
        oc.unsorted_segment_sum(each, months, 12)
        for each in (np.nan_to_num(ocean), (~np.isnan(ocean)).astype("float64"))
    )
    anomalies = np.nan_to_num(ocean - (sums / numbers).persist()[months])
    # With these weights, each cell's share of the variance follows its area.
    weights = np.sqrt(np.cos(np.deg2rad(field.lat.values)).clip(0)).repeat(field.lon.size)
    weighted = (anomalies * weights[is_ocean]).persist()
    u, s, vh = oc.svd(weighted, count)
    # Each cell of the map takes its column of vh, and land is masked afterwards.
    maps = oc.where(is_ocean, vh[:, is_ocean.cumsum() - 1], np.nan).reshape(count, *field.shape[1:])
    for key, tensor, axes in [("pattern", maps, ["lat", "lon"]), ("series", (u * s).T, ["time"])]:
        coords = {"mode": np.arange(1, count + 1)} | {axis: field[axis] for axis in axes}
        oc.save(tensor, output, key=key, dims=list(coords), coords=coords)
    print("shares of the variance:", *(s**2 / (weighted**2).sum()).compute())


def write_made_up(path: Path) -> None:
    rng, time = np.random.default_rng(0), xr.date_range("2000", periods=120, freq="MS")
    lat, lon = np.arange(-85.0, 90, 10), np.arange(0.0, 360, 10)
    waves = np.sin(np.deg2rad(lon) * [[1], [2], [3]])[:, None] * np.cos(np.deg2rad(lat))[:, None]
    strengths = rng.normal(size=(120, 3)) * [3, 2, 1] + np.sin(np.arange(120) * np.pi / 6)[:, None]
    sst = 288 + np.tensordot(strengths, waves, 1) + rng.normal(0, 0.3, (120, 18, 36))
    sst[rng.random(sst.shape) < 0.02] = sst[:, 5:9, 3:12] = np.nan
    packing = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 288.0, "_FillValue": -32768}
    field = xr.DataArray(sst, {"time": time, "lat": lat, "lon": lon}, name="sst")
    field.to_netcdf(path, encoding={"sst": packing})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("files", nargs="?", help="without them, a field is made up")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--key")
    parser.add_argument("--modes", type=int, default=3)
    parser.add_argument("--memory", default="512MiB")
    arguments = parser.parse_args()
    if arguments.output.exists():
        parser.error(f"{arguments.output} exists; remove it, or give a new path")
    files = arguments.files or arguments.output.with_name("made-up-sst.nc")
    if not arguments.files:
        write_made_up(files)
    with dask.config.set({"outcore.memory": arguments.memory}):
        field = oc.open(files, arguments.key).to_xarray()
        find_modes(field, arguments.modes, arguments.output)
