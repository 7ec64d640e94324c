"""A quantized checkpoint's speed through `steady serve`, beside int4 made at load.

python -m benchmarks.checkpoint CHECKPOINT [--original MODEL]
"""

import argparse
import random
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

from benchmarks.serving import load
from benchmarks.serving.servers import Server, steady_command

# Streams, prompt tokens and output tokens.
ROWS = {"One stream": (1, 1, 128), "Prefill": (1, 512, 1), "16 streams": (16, 16, 32)}


def rate(server: Server, row: str, seed: int) -> float:
    streams, prompt, output = ROWS[row]
    rng = random.Random(f"{row} {seed}")
    requests = [load.Request(rng.choices(range(256), k=prompt), output) for _ in range(streams)]
    seen = load.send(server.port, requests)
    seconds = max(stream.ended for stream in seen) - min(stream.sent for stream in seen)
    return streams * max(prompt, output) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint")
    parser.add_argument("--original", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    commands = {
        "int4 made at load": steady_command(args.original, "int4"),
        "as stored": steady_command(args.checkpoint, "none"),
        "with --quantization int4": steady_command(args.checkpoint, "int4"),
    }
    with ExitStack() as stack:
        log = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "servers.log"
        servers = [stack.enter_context(closing(Server(c, log))) for c in commands.values()]
        print(f"| Tokens/s | {' | '.join(commands)} |\n|---|---|---|---|")
        for row in ROWS:
            rounds = [
                [rate(server, row, seed) for server in servers] for seed in range(args.rounds)
            ]
            cells = (
                f"{median(r[i] for r in rounds):.0f} ({median(r[i] / r[0] for r in rounds):.2f})"
                for i in range(len(servers))
            )
            print(f"| {row} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
