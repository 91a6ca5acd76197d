"""The `outcore` command. Its modules import the library late, so that `--help` is quick."""

import click

from outcore.base.version import __version__
from outcore.cli import demo, factors, graphs, info, models, ops, status, stores
from outcore.cli.failures import PlainFailures


@click.group(cls=PlainFailures, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="outcore")
@click.option("--traceback", is_flag=True, help="Show where an error came from.")
def main(traceback: bool) -> None:
    """Tensor ops on data larger than memory, on one machine or a Dask cluster.

    Try `outcore demo`. A job that stops resumes when the same command is run again.
    """


for _command in (
    ops.cholesky,
    factors.factor,
    factors.solve,
    ops.sparse_matmul,
    ops.segment_prod,
    ops.quantized_mul,
    models.quantize,
    ops.convert,
    graphs.run,
    info.info,
    status.status,
    stores.verify,
    stores.clean,
    demo.demo,
):
    main.add_command(_command)
