"""Call a function of a test module: call.py FILE FUNCTION ARGUMENTS_AS_JSON. It is what `on_ranks` starts."""

import json
import runpy
import sys

if __name__ == "__main__":
    runpy.run_path(sys.argv[1])[sys.argv[2]](*json.loads(sys.argv[3]))
