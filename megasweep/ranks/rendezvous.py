"""Where a job's ranks meet: a port on the first node, from which torch's store is served."""

import os
import socket
import time
from collections.abc import Set
from pathlib import Path

_LOOPBACK = "127.0.0.1"


class Rendezvous:
    """One node's part in it. Making it sets the variables that all of the node's ranks share."""

    def __init__(self, world: int, nodes: int) -> None:
        self._nodes = nodes
        self.node = int(os.environ["SLURM_PROCID"]) if nodes > 1 else 0
        # The first node serves the store from this very socket, so no other job can take the port.
        interface = "" if nodes > 1 and self.node == 0 else _LOOPBACK
        self.listener = socket.create_server((interface, 0), backlog=world)
        self._store: object = None  # it serves while it is referenced
        host, port = _LOOPBACK, str(self.listener.getsockname()[1])
        if nodes > 1:
            host, port = self._share_address(port)
        else:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        self.endpoint = f"{host}:{port}"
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
        file = _shared("rendezvous")
        if self.node == 0:
            partial = file.with_suffix(".partial")
            partial.write_text(f"{socket.gethostname()} {port}")
            partial.replace(file)
        _wait_for({file})
        return file.read_text().split()

    def serve_store(self) -> None:
        """On the first node, serve torch's store from this process, until it leaves."""
        with self.listener:
            if self.node == 0:
                from torch.distributed import TCPStore

                self._store = TCPStore(
                    _LOOPBACK,
                    self.listener.getsockname()[1],
                    is_master=True,
                    wait_for_workers=False,
                    multi_tenant=True,
                    master_listen_fd=self.listener.detach(),
                )

    def leave(self, *, has_failed: bool) -> None:
        """Call this when the node's ranks have ended. The first node waits for the others.

        They may still need the store: even torchrun's exit barrier lets the first node go first.
        """
        if self.node:
            _shared(f"rendezvous.left-{self.node}").touch()
        elif self._nodes > 1 and not has_failed:
            marks = {_shared(f"rendezvous.left-{node}") for node in range(1, self._nodes)}
            _wait_for(marks)
            for mark in marks:
                mark.unlink()
        self._store = None


def _shared(name: str) -> Path:
    return Path(os.environ["MEGASWEEP_ATTEMPT"], name)


def _wait_for(files: Set[Path]) -> None:
    folder = next(iter(files)).parent
    while not files <= set(folder.iterdir()):  # NFS would remember that exists() was false
        time.sleep(0.1)
