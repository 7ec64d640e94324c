"""Certificates for tests of TLS."""


def inner_tls(folder, authority, name):
    """The --inner-tls-* settings of a service called `name`. `authority` is a trustme.CA."""
    folder.mkdir()
    issued = authority.issue_cert(name)
    pems = {
        "ca": authority.cert_pem,
        "cert": issued.cert_chain_pems[0],
        "key": issued.private_key_pem,
    }
    for kind, pem in pems.items():
        pem.write_to_path(folder / kind)
    return {f"inner_tls_{kind}": str(folder / kind) for kind in pems}
