def write_tls_files(folder):
    """Returns the Security, and the flags that name its files."""
    from distributed import Security

    security = Security.temporary()
    (folder / "cert.pem").write_text(security.tls_worker_cert)
    (folder / "key.pem").write_text(security.tls_worker_key)
    return security, ["--tls-ca-file", "cert.pem", "--tls-cert", "cert.pem", "--tls-key", "key.pem"]
