"""The table that tour.sh ends with.

python examples/tour_table.py RUN...    where RUN.json holds what `eval RUN --json` printed
"""

from __future__ import annotations

import json
import sys
from pathlib import Path

from minimind_ds.run_files import METRICS, read_lines

print(f"{'stage':<13}{'right answers':<15}{'95% interval':<15}training time")
for run in sys.argv[1:]:
    score = json.loads(Path(f"{run}.json").read_bytes())
    interval = "{:.0%} to {:.0%}".format(*score["reward_interval"])
    print(f"{run:<13}{score['reward']:<15.0%}{interval:<15}{read_lines(Path(run, METRICS))[-1]['seconds']:.0f} s")
