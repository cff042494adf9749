"""What a worker is started with."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from teletensor.common.addresses import Address
from teletensor.common.tls import Tls
from teletensor.server.devices.device import Device
from teletensor.server.sessions.allowed_peers import AllowedPeers
from teletensor.server.state.files.data_dir import DataDir

# Longer than a client keeps trying to resume.
DEFAULT_LEASE_SECONDS = 12.0
# Outlasts a client that is suspended for a while, or stopped in a debugger.
DEFAULT_CLIENT_TIMEOUT_SECONDS = 600.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """The flags of `teletensor worker`, parsed."""

    listen: Address
    devices: Sequence[Device]
    memory_limit: int
    advertise: Address | None = None
    data_dir: DataDir = field(default_factory=DataDir)
    token: str | None = field(default=None, repr=False)
    tls: Tls | None = None
    tls_require_client_cert: bool = False
    allowed_peers: AllowedPeers = field(default_factory=AllowedPeers)
    lease: float = DEFAULT_LEASE_SECONDS
    client_timeout: float = DEFAULT_CLIENT_TIMEOUT_SECONDS
    direct_port: int = 0
    no_direct: bool = False
    no_local_lane: bool = False
    pytorch: bool = False
    tensorflow: bool = False
    metrics_port: int | None = None
    owns_process: bool = False  # No flag: nothing else in the process takes memory, so the limit can cover all of it.

    @property
    def has_direct(self) -> bool:
        return not (self.no_direct or self.no_local_lane or self.tls)
