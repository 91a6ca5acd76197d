"""These tests start real programs. tests/sites/install.sh installs them."""

# These are programs, which must not run when their docstrings are searched for examples.
collect_ignore = ["sftp_filter.py", "windows_job.py"]
