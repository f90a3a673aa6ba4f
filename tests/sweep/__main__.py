"""`python -m tests.sweep [--pipeline | --skipping | --context | --experts] [TASK/TYPE ...]`: prints verdicts."""

import os
import re
import sys
import tempfile
from collections import Counter

os.environ |= {"TRANSFORMERS_VERBOSITY": "critical", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_OFFLINE": "1"}
os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


def main():
    from fmpt.sharding.layout import bucketing
    from tests import ranks
    from tests.sweep import tiny, trial

    bucketing.SMALLEST = 256  # so that tiny models have several buckets too
    counts, names = Counter(), [word for word in sys.argv[1:] if not word.startswith("--")]
    size, test = 2, trial.trial
    if "--pipeline" in sys.argv:
        test = trial.pipelined
    if "--skipping" in sys.argv:
        size, test = 1, trial.skipping
    if "--context" in sys.argv:
        test = trial.spread_over_positions
    if "--experts" in sys.argv:
        test = trial.spread_over_experts
        names = names or list(filter(tiny.has_experts, tiny.names()))
    for name in names or tiny.names():
        with tempfile.TemporaryDirectory() as folder:
            try:
                verdict, reasons = ranks.on(size, test, name, folder)[0]
            except Exception as error:
                verdict, reasons = "FAILS", [str(error)]
        counts[verdict] += 1
        if verdict == "passes":
            counts.update(f"of them: {re.split(' is off| reads', reason)[0]}" for reason in reasons)
        print(name, verdict, *reasons, sep="\t", flush=True)
    ranks.stop_all()
    print(*(f"{count} {verdict}" for verdict, count in sorted(counts.items())), sep="\n")
    return bool(counts["FAILS"])


if __name__ == "__main__":
    sys.exit(main())
