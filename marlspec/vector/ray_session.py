"""The connection to Ray, and where on it the actors go."""

import os
import random
import site
import socket
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType

_TOKEN = Path(".ray", "auth_token")


class Session:
    """If a `RayEnv` connected to Ray, the last one to close disconnects.

    Attributes:
        real_home: The user's home folder, while a Ray runs that was started in another.
    """

    def __init__(self) -> None:
        self.users: set[object] = set()
        self.real_home: str | None = None
        self._cleanup: ExitStack | None = None
        self._address: str | None = None

    def join(self, ray: ModuleType, user: object, address: str | None) -> None:
        if not ray.is_initialized():
            self._connect(ray, address)
        elif address and address not in ("auto", self._address):
            _require_connected_to(ray, address)
        self.users.add(user)

    def leave(self, user: object) -> None:
        self.users.remove(user)
        if self._cleanup is not None and not self.users:
            self._cleanup.close()
            self._cleanup = self._address = self.real_home = None

    def _connect(self, ray: ModuleType, address: str | None) -> None:
        if not address or address == "auto":
            address = os.environ.get("RAY_ADDRESS") or address or "local"
        self.real_home = str(Path.home()) if address == "local" else None
        with ExitStack() as cleanup:
            if address == "local":
                home = cleanup.enter_context(TemporaryDirectory(prefix="marlspec-ray-"))
                with without_probes(Path(home)):
                    ray.init("local", include_dashboard=False, logging_level="ERROR")
            else:
                ray.init(address, logging_level="ERROR")
            cleanup.callback(ray.shutdown)
            self.users, self._address, self._cleanup = set(), address, cleanup.pop_all()


@contextmanager
def without_probes(home: Path) -> Iterator[None]:
    """Keeps a Ray that is started inside from contacting addresses outside this machine.

    Even with usage statistics off, Ray asks the cloud providers' metadata addresses where it runs,
    unless it finds a certain file in the home folder. So it starts in the empty folder `home`.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    if (Path.home() / _TOKEN).is_file():
        (home / ".ray").symlink_to(Path.home() / ".ray")
    changes = {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    before = {name: os.environ[name] for name in changes if name in os.environ}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in changes.keys() - before.keys():
            os.environ.pop(name, None)
        os.environ.update(before)
        # Ray makes a token once in a process, and its later starts need it when `home` is gone.
        if (home / _TOKEN).is_file() and not (home / ".ray").is_symlink():
            os.environ["RAY_AUTH_TOKEN"] = (home / _TOKEN).read_text()


def nodes_for(ray: ModuleType, actors: int) -> list[str]:
    """A node for each actor, in proportion to the nodes' CPUs."""
    cpus = {n["NodeID"]: n["Resources"].get("CPU", 0) for n in ray.nodes() if n["Alive"]}
    if not any(cpus.values()):
        warnings.warn("no node of Ray's has a CPU, so the envs run on those without", stacklevel=2)
        cpus = dict.fromkeys(cpus, 1)
    nodes = [node for node in cpus if cpus[node]]
    random.SystemRandom().shuffle(nodes)  # Else all small vectors would share the first nodes.
    taken: Counter[str] = Counter()
    for _ in range(actors):
        taken[min(nodes, key=lambda node: (taken[node] + 1) / cpus[node])] += 1
    return list(taken.elements())


def _require_connected_to(ray: ModuleType, address: str) -> None:
    if "://" in address or ray.util.client.ray.is_connected():
        message = f"Ray is already connected, so address={address!r} is ignored"
        warnings.warn(message, stacklevel=4)
        return

    def located(address: str) -> tuple[str, str]:
        host, _, port = address.rpartition(":")
        host = host.strip("[]") if host.startswith("[") else socket.gethostbyname(host)
        is_here = host.startswith("127.") or host in ("::1", ray.util.get_node_ip_address())
        return "here" if is_here else host, port

    current = ray.get_runtime_context().gcs_address
    host, port = located(current)
    if (host, port) != (("here", port) if address == "local" else located(address)):
        raise ValueError(
            f"expected Ray at {address!r}, found it connected to {current!r}: "
            "pass no address, or call ray.shutdown() first"
        )
