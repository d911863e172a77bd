"""`python -m minimind_ds`, and `deepspeed --module minimind_ds`."""

import os
import sys

if __name__ == "__main__":
    # `python -m` searches the current folder first, where a stray random.py would run in place of the real module.
    if sys.path[0] in ("", os.getcwd()):  # noqa: PTH109
        del sys.path[0]
        sys.path.append(os.path.dirname(os.path.dirname(__file__)))  # noqa: PTH120  (a bare checkout's children need it)

    from minimind_ds.cli.main import main

    main()
