"""torchrun, less the traceback that it adds when a rank has already said what went wrong."""

import logging
import sys

from torch.distributed import run
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

if __name__ == "__main__":
    logging.disable(logging.ERROR)
    try:
        run.main(["--local-addr=127.0.0.1", *sys.argv[1:]])
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        sys.exit(f"Rank {rank} was killed by {failure.signal_name()}." if failure.exitcode < 0 else failure.exitcode)
    except SignalException:
        sys.exit(130)
