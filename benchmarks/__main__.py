import argparse
import importlib
import os
import time

import torch

PARTS = (
    "explainers",
    "tree_shap",
    "tree_search",
    "tree_repair",
    "heat_maps",
    "kernel",
    "level_set",
    "queries",
    "photos",
    "graphs",
    "audits",
    "default_audit",
    "commands",
    "interactive",
    "defences",
    "proofs",
    "repairs",
    "rigging",
    "text",
    "concepts",
    "scoreboard",
)
QUICK_PARTS = ("explainers", "tree_shap", "queries", "default_audit", "graphs", "proofs", "repairs")

parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Run nullsight beside its peers.")
parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all if none is named")
parser.add_argument("--quick", action="store_true", help="only the first case of each long table, in the main parts")
arguments = parser.parse_args()
chosen = arguments.parts or (QUICK_PARTS if arguments.quick else PARTS)
if unknown := set(chosen) - set(PARTS):
    parser.error(f"no such part: {', '.join(unknown)}")
device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{os.cpu_count()} CPU cores"
print(f"torch {torch.__version__}, {device}, {torch.get_num_threads()} threads")
for part in chosen:
    start = time.perf_counter()
    importlib.import_module(f"benchmarks.{part}").main()
    print(f"\nThe part {part} took {time.perf_counter() - start:.0f} s.", flush=True)
