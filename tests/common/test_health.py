from steady_cli.main import main
from steady_cli.probe import passes
from steady_common.health import Probes, serve_probes
from tests.support.cluster import free_port


def test_each_probe_has_its_own_answer_computed_when_asked():
    true, port = set(), free_port()
    names = ("startup", "liveness", "readiness")
    server = serve_probes(Probes(*(lambda name=name: name in true for name in names)), port)
    try:
        for chosen in names:
            true.clear()
            true.add(chosen)
            codes = {name: main(["probe", name, f"--health-port={port}"]) for name in names}
            assert codes == {name: int(name != chosen) for name in names}
            assert passes(f"127.0.0.1:{port}", "") == (chosen == "readiness")
            assert not passes(f"127.0.0.1:{port}", "unknown")
    finally:
        server.stop(None).wait()
    assert main(["probe", f"--health-port={port}"]) == 1
