"""Runs the command line with a short write timeout and keep-alive interval."""

import syclone.cli
from syclone.server import streaming, write_timeout

if __name__ == "__main__":
    write_timeout.WRITE_TIMEOUT_SECONDS, streaming.KEEP_ALIVE_SECONDS = 0.5, 0.05
    syclone.cli.main()
