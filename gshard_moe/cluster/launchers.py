"""What started this process, and where the others are. Finding that out asks no server.

JAX's own detection lacks Open MPI 5 without mpi4py, and Kubernetes without a client and a role.
"""

import os
import re
import socket
import zlib
from typing import NamedTuple

import jax
from jax._src import hardware_utils  # there is no public way to count TPU chips unopened

from gshard_moe.errors import UserError

_KUBERNETES_PORT = 8476
_FIRST_PORT, _PORTS = 61440, 4096  # above those that Linux hands out


class Launch(NamedTuple):
    """Arguments of `jax.distributed.initialize`.

    JAX fills in those that are None by the detection `method`, or by any method if that is None.
    """

    coordinator: str | None = None
    size: int | None = None
    rank: int | None = None
    method: str | None = "deactivate"


def find_launch(coordinator: str | None, count: int | None, index: int | None) -> Launch | None:
    """The flags, completed by the launcher. None for a process that runs alone."""
    given = Launch(coordinator, count, index)
    if None not in given:
        return _checked(given)
    found = _open_mpi(given) or _slurm() or _cloud_tpu() or _kubernetes(given)
    if found is None and given in (Launch(), Launch(size=1)):
        return None
    if found is None:
        raise UserError("Give --coordinator, --num_processes and --process_id together.")
    flags = {name: x for name, x in given._asdict().items() if x is not None and name != "method"}
    return _checked(found._replace(**flags))


def _checked(launch: Launch) -> Launch:
    coordinator, count, index, _ = launch
    if coordinator is not None and not re.fullmatch(r".+:\d{1,5}", coordinator):
        raise UserError(f"--coordinator is HOST:PORT; got '{coordinator}'.")
    if count is not None and index is not None and index >= count:
        raise UserError(f"--process_id counts from 0 to {count - 1}, and this process is {index}.")
    return launch


def _open_mpi(given: Launch) -> Launch | None:
    """This is tried before Slurm, whose variables would describe `mpirun`'s daemons."""
    count = int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1))
    if count == 1:
        return None
    launch = Launch(_named_coordinator(given), count, int(os.environ["OMPI_COMM_WORLD_RANK"]))
    if launch.coordinator:
        return launch
    job = os.environ.get("PMIX_NAMESPACE", "")
    port = _port(_FIRST_PORT + zlib.crc32(job.encode()) % _PORTS)
    if os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") == str(count):
        return launch._replace(coordinator=f"127.0.0.1:{port}")
    if "OMPI_MCA_orte_hnp_uri" in os.environ:  # before version 5
        return launch._replace(method="ompi")
    launcher = re.fullmatch(r"\w+-(.+)-\d+@\d+", job)  # as in prterun-HOST-PID@1
    own_host = os.environ.get("PMIX_HOSTNAME", "").partition(".")[0]
    if not launcher or (launch.rank == 0 and launcher[1].partition(".")[0] != own_host):
        raise UserError(
            "Rank 0 is not known to be on the host that ran mpirun, so the others cannot find it. "
            "Add --coordinator=HOST:PORT, with the first host of the job and any free port."
        )
    return launch._replace(coordinator=f"{launcher[1]}:{port}")


def _slurm() -> Launch | None:
    is_step = os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1"
    return Launch(method="slurm") if is_step else None


def _cloud_tpu() -> Launch | None:
    wanted = "tpu" in (jax.config.values["jax_platforms"] or "tpu")
    if (
        wanted
        and _may_have_tpu_peers()
        and hardware_utils.num_available_tpu_chips_and_device_id()[0]
    ):
        return Launch(method=None)
    return None


def _may_have_tpu_peers() -> bool:
    """One host is not left to JAX, which would wait for Kaggle's host `local` to be in DNS."""
    hosts = os.environ.get("TPU_PROCESS_ADDRESSES") or os.environ.get("TPU_WORKER_HOSTNAMES")
    if not hosts:  # only the metadata server knows
        return "TPU_SKIP_MDS_QUERY" not in os.environ
    return "," in hosts or os.environ.get("MEGASCALE_NUM_SLICES", "1") not in ("", "1")


def _kubernetes(given: Launch) -> Launch | None:
    """The pods of an indexed Job are JOB-INDEX.SUBDOMAIN. Without a subdomain, each runs alone."""
    if not os.environ.keys() >= {"KUBERNETES_SERVICE_HOST", "JOB_COMPLETION_INDEX"}:
        return None
    index, coordinator = int(os.environ["JOB_COMPLETION_INDEX"]), _named_coordinator(given)
    if not coordinator and (pod := re.fullmatch(rf"([^.]+)-{index}(\..+)", socket.getfqdn())):
        coordinator = f"{pod[1]}-0{pod[2]}:{_port(_KUBERNETES_PORT)}"
    if not coordinator and (given.size or 1) == 1:
        return None
    if not coordinator:
        raise UserError(
            "The pods of this Job cannot find each other. Give them a headless Service and its "
            "name as their `subdomain`, as recipes/kubernetes.yaml does, or give --coordinator."
        )
    if not given.size:
        raise UserError(
            "Kubernetes does not tell a pod how many there are. Set --num_processes to the Job's "
            "`completions`, or to 1 for pods that work alone."
        )
    return Launch(coordinator, given.size, index) if given.size > 1 else None


def _named_coordinator(given: Launch) -> str | None:
    return given.coordinator or os.environ.get("JAX_COORDINATOR_ADDRESS")


def _port(default: int) -> str:
    return os.environ.get("JAX_COORDINATOR_PORT", str(default))
