"""Run the microbenchmarks on a GPU, in stages. `make bench-cuda` runs this."""

import sys

from tests.gpu import driver, timings

if __name__ == "__main__":
    sys.exit(driver.main("bench-cuda", timings.stages, __doc__))
