"""A start with the model on disk: `steady serve` to its first token, beside transformers' load.

python -m benchmarks.startup [MODEL] [--quantization int8 int4 none]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

from benchmarks.serving import load
from benchmarks.serving.servers import Server, steady_command

TRANSFORMERS = """
import os, sys
from transformers import AutoModelForCausalLM, AutoTokenizer
AutoTokenizer.from_pretrained(sys.argv[1])
AutoModelForCausalLM.from_pretrained(sys.argv[1])
os._exit(0)
"""


def transformers_seconds(model: str) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", TRANSFORMERS, model], check=True, capture_output=True)
    return time.perf_counter() - began


def steady_seconds(model: str, quantization: str) -> float:
    began = time.perf_counter()
    with (
        tempfile.NamedTemporaryFile() as log,
        closing(Server(steady_command(model, quantization), Path(log.name))) as server,
    ):
        load.send(server.port, [load.Request([1, 2, 3], 1)])
        return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantization", nargs="+", default=["int8", "int4", "none"])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    transformers_seconds(args.model)  # downloads it, and warms the page cache
    os.environ["HF_HUB_OFFLINE"] = "1"
    theirs: list[float] = []
    ours: dict[str, list[float]] = {name: [] for name in args.quantization}
    for _ in range(args.rounds):
        theirs.append(transformers_seconds(args.model))
        for name, times in ours.items():
            times.append(steady_seconds(args.model, name))
    print("| Start | Seconds | ÷ transformers |\n|---|---|---|")
    print(f"| transformers, import and load | {median(theirs):.1f} | |")
    for name, times in ours.items():
        ratio = median(times) / median(theirs)
        print(f"| steady serve, {name}, to the first token | {median(times):.1f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
