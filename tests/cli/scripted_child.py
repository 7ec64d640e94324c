"""Stands in for a service. Usage: JOURNAL NAME HEALTH_PORT ACT...; run N does the Nth act."""

import signal
import sys
from pathlib import Path

from steady_common.health import Probes, serve_probes

journal, name, port, *acts = sys.argv[1:]


def note(event):
    with open(journal, "a") as file:
        print(name, event, file=file)


runs = Path(journal).read_text().splitlines().count(f"{name} began")
act = acts[min(runs, len(acts) - 1)]
note("began")
if act.isdigit():
    sys.exit(int(act))
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
probes = Probes(lambda: act != "load", lambda: act != "hang", lambda: act == "serve")
server = serve_probes(probes, int(port))
signal.sigwait([signal.SIGTERM])
note("drained")
if act == "linger":
    signal.pause()
