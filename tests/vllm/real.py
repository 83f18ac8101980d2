"""Real vLLM on the CPU and on loopback, in an environment of its own. `python -m tests.vllm.real` installs it."""

import json
import os
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

from packaging.requirements import Requirement

from tests.gateway.peers import free_port, running
from trimtab.apis.vllm.wire import FLAG

VERSION = "0.35.0"
MODEL = "smol"
CONTEXT = 128
ROOT = Path(__file__).parents[2]
ENVIRONMENT = ROOT / ".peers" / f"vllm-{VERSION}"
# What vLLM requires only for GPUs, sound and video. Its PyTorch gives way to the one that the other tests use.
_LEFT_OUT = ("torch", "nvidia", "nvtx", "pynv", "flashinfer", "humming", "quack", "tilelang", "tokenspeed")
_LEFT_OUT += ("apache-tvm", "fastsafetensors", "instanttensor")


def install():
    """Trimtab goes in with vLLM's own pins, which shows that the two can share an environment."""
    subprocess.run([sys.executable, "-m", "venv", ENVIRONMENT], check=True)
    pip = [ENVIRONMENT / "bin" / "pip", "install", "--quiet", "--no-warn-conflicts", "--disable-pip-version-check"]
    subprocess.run([*pip, "--no-deps", f"vllm=={VERSION}"], check=True)
    [vllm] = distributions(name="vllm", path=list(map(str, ENVIRONMENT.glob("lib/*/site-packages"))))
    required = [text for text in vllm.requires if "extra ==" not in text]
    kept = [text for text in required if not Requirement(text).name.lower().startswith(_LEFT_OUT)]
    pins = [line for line in (ROOT / "constraints.txt").read_text().split() if line.startswith(("torch=", "triton="))]
    subprocess.run([*pip, *kept, *pins, "--editable", ROOT], env=os.environ | {"TRIMTAB_NO_ENGINE": "1"}, check=True)


def vllm_server(checkpoint, home, *flags, plugin=True, **variables):
    (home / "cpu_kernels-0.dist-info").mkdir()
    (home / "cpu_kernels-0.dist-info/METADATA").write_text("Name: cpu_kernels\nVersion: 0\n")
    entry_point = "[vllm.general_plugins]\ncpu_kernels = tests.vllm.cpu_kernels:install\n"
    (home / "cpu_kernels-0.dist-info/entry_points.txt").write_text(entry_point)
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(home),
        "PYTHONPATH": os.pathsep.join(map(str, (home, ROOT, ROOT / "src"))),
        "TRIMTAB_CACHE": str(ENVIRONMENT / "cache"),
        **dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE"), "1"),
        **dict.fromkeys(("VLLM_HOST_IP", "VLLM_LOOPBACK_IP"), "127.0.0.1"),
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": "1",
        "TRITON_INTERPRET": "1",
        "CUDA_VISIBLE_DEVICES": "",  # Without it, vLLM turns Triton off.
        **variables,
    }
    port = free_port()
    command = [ENVIRONMENT / "bin" / "vllm", "serve", checkpoint, "--served-model-name", MODEL]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    command += ["--dtype", "float32", "--enforce-eager", "--max-model-len", str(CONTEXT), "--max-num-seqs", "4"]
    command += ["--kv-cache-memory-bytes", "50000000", "--kernel-config", json.dumps({"enable_jit_warmup": False})]
    command += [*flags, *(FLAG.split() if plugin else ())]
    return running(command, environment, port, "/health", seconds=900)


if __name__ == "__main__":
    install()
