"""A peer that hangs up in its TLS handshake, after the listener has stopped."""

import asyncio

from distributed import Security
from distributed.comm import listen
from distributed.comm.tcp import TLSListener

from dask_rig._upstream import listeners
from dask_rig.network import certificates, keys


def test_it_raises_nothing(monkeypatch):
    async def main():
        security = Security(**certificates.issue(keys.TLS_ROLES))
        listener = await listen("tls://127.0.0.1:0", print, **security.get_listen_args("worker"))
        handlings, handle = asyncio.Queue(), listener.tcp_server.handle_stream
        listener.tcp_server.handle_stream = lambda *a: handlings.put_nowait(handle(*a))
        _, peer = await asyncio.open_connection(*listener.get_host_port())
        handling = asyncio.create_task(await handlings.get())
        await asyncio.sleep(0)
        listener.stop()
        peer.close()
        await asyncio.wait_for(handling, 30)

    monkeypatch.setattr(TLSListener, "_prepare_stream", TLSListener._prepare_stream)
    listeners.ignore_late_handshakes()
    asyncio.run(main())
