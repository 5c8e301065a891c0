"""Where a job's ranks meet: a port on the first node, from which torch's store is served."""

import contextlib
import os
import socket
import time
from pathlib import Path
from typing import Any

_LOOPBACK = "127.0.0.1"
_LEFT = "megasweep/left/"
_POLL_S = 0.1


class Rendezvous:
    """One node's part in it. Making it sets the variables that all of the node's ranks share."""

    def __init__(self, world: int, nodes: int) -> None:
        self._nodes = nodes
        self.node = int(os.environ["SLURM_PROCID"]) if nodes > 1 else 0
        # The first node serves the store from this very socket, so no other job can take the port.
        interface = "" if nodes > 1 and self.node == 0 else _LOOPBACK
        self.listener = socket.create_server((interface, 0), backlog=world)
        self._store: Any = None  # it serves while it is referenced
        host, port = _LOOPBACK, str(self.listener.getsockname()[1])
        if nodes > 1:
            host, port = self._share_address(port)
        else:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        self.host, self.port = host, int(port)
        os.environ.update(
            MASTER_ADDR=host,
            MASTER_PORT=port,
            WORLD_SIZE=str(world),
            LOCAL_WORLD_SIZE=str(world // nodes),
            NODE_RANK=str(self.node),
            NNODES=str(nodes),
        )

    def _share_address(self, port: str) -> list[str]:
        """Return the first node's host and port, which it writes into the attempt's folder."""
        file = Path(os.environ["MEGASWEEP_ATTEMPT"], "rendezvous")
        if self.node == 0:
            partial = file.with_suffix(".partial")
            partial.write_text(f"{socket.gethostname()} {port}")
            partial.replace(file)
        while file not in file.parent.iterdir():  # NFS would remember that exists() was false
            time.sleep(_POLL_S)
        return file.read_text().split()

    def open_store(self) -> None:
        """Serve torch's store from this process on the first node, and join it on the others."""
        from torch.distributed import TCPStore

        if self.node:
            self.listener.close()
            self._store = TCPStore(self.host, self.port)
        else:
            options = {"is_master": True, "wait_for_workers": False, "multi_tenant": True}
            descriptor = self.listener.detach()
            self._store = TCPStore(_LOOPBACK, self.port, master_listen_fd=descriptor, **options)

    def leave_store(self, *, has_failed: bool = False) -> None:
        """Call this when the node's ranks have ended. The first node waits for the others.

        They may still need the store: even torchrun's exit barrier lets the first node go first.
        """
        if self.node:
            with contextlib.suppress(RuntimeError):  # a first node that failed has not waited
                self._store.set(f"{_LEFT}{self.node}", "")
        elif self._nodes > 1 and not has_failed:
            others = [f"{_LEFT}{node}" for node in range(1, self._nodes)]
            while not self._store.check(others):  # its wait() would not let a signal through
                time.sleep(_POLL_S)
        self._store = None
