"""A raylet aborts if its two agents take 15 s to start and report their ports. Ray has no setting for that limit."""

import itertools

from ray._private import services

_UNUSED = ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port")  # An agent reports these as -1.


def never_await(first_port):
    """From now on, each raylet that this process starts is told the ports beforehand.

    The network is the test run's own. Each of its processes needs a range of its own, below those that Linux hands out.
    """
    ports, start = itertools.count(first_port), services.start_ray_process

    def start_with_ports(command, process_type, *arguments, **options):
        if process_type == "raylet":
            port, flag = next(ports), "--runtime-env-agent-port"
            command = [word.replace(f"{flag}=0", f"{flag}={port}") for word in command]
            command += [f"--runtime_env_agent_port={port}", *(f"--{name}=-1" for name in _UNUSED)]
        return start(command, process_type, *arguments, **options)

    services.start_ray_process = start_with_ports
