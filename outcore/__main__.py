"""`python -m outcore`."""

from outcore.cli import main

if __name__ == "__main__":
    main(prog_name="outcore")
