"""The script for `deepspeed`, `torchrun`, `mpirun`, `srun` or plain `python`. It is `minimind-ds train`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # so that a bare checkout runs too
    from minimind_ds.cli.main import main

    main(["train", *sys.argv[1:]])
