import os
import socket
import subprocess

import pytest

from tests.commands import argv


@pytest.fixture(scope="module")
def launch():
    """Starts `count` processes of a command on loopback, and kills those that are left over."""
    started = []

    def launch(*arguments, count=1, slurm=False, **options):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        for i in range(count):
            flags, env = [], dict(os.environ)
            if slurm:
                env |= {
                    "SLURM_JOB_ID": "1",
                    "SLURM_STEP_NODELIST": "127.0.0.1",
                    "JAX_COORDINATOR_PORT": str(port),
                    "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}",
                    **dict.fromkeys(["SLURM_NTASKS", "SLURM_STEP_NUM_TASKS"], str(count)),
                    **dict.fromkeys(["SLURM_PROCID", "SLURM_LOCALID"], str(i)),
                }
            elif count > 1:
                flags = [
                    f"--coordinator=127.0.0.1:{port}",
                    f"--num_processes={count}",
                    f"--process_id={i}",
                ]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            started.append(subprocess.Popen(argv(*arguments, *flags), env=env, **pipes, **options))
        return started[-count:]

    yield launch
    for process in started:
        process.kill()
        process.wait()
