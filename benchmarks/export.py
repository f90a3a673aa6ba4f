"""A merged export, beside PEFT's merge_and_unload and save_pretrained: python -m benchmarks.export"""

import copy
import itertools
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import peft
import safetensors.torch
import torch
import transformers

import fmpt
from benchmarks import common

MODELS = {
    "GPT-2, 124M": lambda: common.build("gpt2-124m"),
    "Llama, 32 layers, 27M": lambda: common.llama(256, 32),
}
ROUNDS = 11


def measure(base, scratch, amp):
    """Seconds for each side in each round. Merging uses PEFT's model up, so it is copied before the clock starts."""
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False))
    state = fmpt.build_step(common.loss_fn, amp=amp).init(model)
    runs = {
        "fmpt": lambda spare, folder: fmpt.export(state, folder, merge=True),
        "PEFT": lambda spare, folder: spare.merge_and_unload().save_pretrained(folder),
    }
    seconds = {name: {"rounds": []} for name in runs}
    for turn in range(ROUNDS + 1):  # the first warms up
        spare = copy.deepcopy(model)
        for name in list(runs)[:: 1 if turn % 2 else -1]:
            start = time.perf_counter()
            runs[name](spare, scratch / name)
            if turn:
                seconds[name]["rounds"].append(time.perf_counter() - start)
        if not turn:
            ours, theirs = (safetensors.torch.load_file(scratch / name / "model.safetensors") for name in runs)
            torch.testing.assert_close(ours, theirs)
        for name in runs:
            shutil.rmtree(scratch / name)
    return seconds


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    results, rows = {}, []
    for (name, build), amp in itertools.product(MODELS.items(), [None, "bf16"]):
        with tempfile.TemporaryDirectory(dir=".") as scratch:
            seconds = results[f"{name}, amp={amp}"] = measure(build(), Path(scratch), amp)
        medians = [f"{1e3 * statistics.median(each['rounds']):.0f}" for each in seconds.values()]
        rows.append([name, str(amp), *medians, f"{common.ratio(seconds, 'fmpt', 'PEFT'):.2f}x"])
    common.publish("export", results, ["model", "amp", "fmpt, ms", "PEFT, ms", "time over PEFT's"], rows)
