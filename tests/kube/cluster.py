"""usage: python -m tests.kube.cluster COMMAND

A real Kubernetes control plane on loopback, with made-up nodes, for fault-injection tests.

  up [N]                start the control plane and nodes node1..nodeN (default 4)
  down                  stop everything and delete the state directory
  env                   print exports that point kubectl at the cluster, as its administrator
  status                show processes, nodes, jobs and pods
  kill-node NAME        power loss: its processes vanish and the API server is not told
  freeze-node NAME      the same, but its processes only stop, so that their connections stay open and silent
  start-node NAME       boot a killed node; the pods that it ran fail with exit code 137
  logs [NAMESPACE/]POD  print a pod's output ("kubectl logs" and "kubectl exec" do not work)

environment (all but the first are read by "up" only):
  KUBE_CLUSTER_DIR         state directory, one per cluster (kube-cluster in the temp directory)
  KUBE_CLUSTER_BIN         directory to search for the programs before PATH
  KUBE_CLUSTER_TIMEOUT     seconds until a silent node is marked unreachable (10)
  KUBE_CLUSTER_TOLERATION  further seconds until its pods are evicted (5)

Needs Linux, openssl and the conda packages kubernetes-server, kubernetes-client and etcd.
Node K has the address 127.0.1.K, 8 CPUs, 16Gi and 2 GPUs. A stand-in kubelet runs each pod's first
container once, as plain processes, with the PATH of "up" and a KUBECONFIG for its ServiceAccount.
There are no images, volumes, init containers, probes, hooks, restarts, envFrom, Services or DNS.
"""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys

from tests.kube.kubelet import run_node, run_pod
from tests.kube.state import (
    CONTROL_PLANE,
    DIR,
    SELF,
    SETTINGS,
    api,
    daemon,
    freeze_trees,
    is_ready,
    pid_of,
    power_off,
    processes_of,
    setting,
    wait_for,
    write_kubeconfig,
)


def start_control_plane(port: int, client: str, peer: str, toleration: int) -> None:
    # One key serves for TLS, for signing tokens, and to keep other users out of etcd.
    # The nodes have no ExternalIP, so the API server never dials a kubelet. Port 0 means no listener.
    tls = "--{0}cert-file=cert.pem --{0}key-file=key.pem --{0}trusted-ca-file=cert.pem --{0}client-cert-auth"
    common = "--kubeconfig=kubeconfig --bind-address=127.0.0.1 --secure-port=0 --leader-elect=false"
    flags = {
        "etcd": f"""
            --data-dir=etcd {tls.format("")} {tls.format("peer-")}
            --listen-client-urls={client} --advertise-client-urls={client}
            --listen-peer-urls={peer} --initial-advertise-peer-urls={peer} --initial-cluster=default={peer}""",
        "kube-apiserver": f"""
            --secure-port={port} --bind-address=127.0.0.1 --advertise-address=127.0.0.1
            --endpoint-reconciler-type=none --service-cluster-ip-range=127.0.2.0/24
            --kubelet-preferred-address-types=ExternalIP
            --tls-cert-file=cert.pem --tls-private-key-file=key.pem
            --authorization-mode=RBAC --token-auth-file=tokens.csv
            --etcd-servers={client} --etcd-cafile=cert.pem --etcd-certfile=cert.pem --etcd-keyfile=key.pem
            --service-account-issuer=https://127.0.0.1:{port}
            --service-account-key-file=cert.pem --service-account-signing-key-file=key.pem
            --default-not-ready-toleration-seconds={toleration}
            --default-unreachable-toleration-seconds={toleration}""",
        "kube-controller-manager": f"""
            {common} --root-ca-file=cert.pem --service-account-private-key-file=key.pem
            --flex-volume-plugin-dir=plugins
            --node-monitor-period=1s --node-monitor-grace-period={setting("timeout")}s""",
        "kube-scheduler": common,
    }
    for name in CONTROL_PLANE:
        daemon(name, [name, *flags[name].split()])
        if name == "kube-apiserver":
            wait_for(name, lambda: api("GET", "namespaces/default"), CONTROL_PLANE[:2])
    wait_for("the controllers", lambda: api("GET", "namespaces/default/serviceaccounts/default"), CONTROL_PLANE)


def start_node(name: str) -> None:
    if not pid_of(name):
        daemon(name, [*SELF, "_node", name])
    wait_for(
        name,
        lambda: (
            is_ready(node := api("GET", f"nodes/{name}"))
            and not re.search("not-ready|unreachable", str(node["spec"].get("taints")))
        ),
        [name],
    )


def up(count: int, timeout: int, toleration: int) -> None:
    programs = {
        name: shutil.which(name, path=os.environ.get("KUBE_CLUSTER_BIN"))
        or shutil.which(name)
        or sys.exit(f"{name} is not installed; see help")
        for name in [*CONTROL_PLANE, "kubectl", "openssl"]
    }
    if DIR.exists() and any(DIR.iterdir()):
        sys.exit(f'{DIR} is not empty; if it holds a cluster, run "down" first')
    for folder in ("", "bin", "log", "pods", "run"):
        (DIR / folder).mkdir(parents=True, exist_ok=True)
    DIR.chmod(0o700)
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(3)]
    ports, token = [s.getsockname()[1] for s in sockets], os.urandom(16).hex()
    SETTINGS.write_text(
        json.dumps(
            {
                "nodes": [f"node{k + 1}" for k in range(count)],
                "port": ports[0],
                "token": token,
                "timeout": timeout,
                "path": f"{DIR}/bin:{os.environ['PATH']}",
            }
        )
    )
    for name, program in programs.items():
        (DIR / "bin" / name).symlink_to(os.path.abspath(program))
    (DIR / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    write_kubeconfig(DIR / "kubeconfig", token, "default")
    subprocess.run(
        [
            "bin/openssl",
            "req",
            "-x509",
            "-newkey",
            "ec",
            "-pkeyopt",
            "ec_paramgen_curve:P-256",
            "-nodes",
            "-days",
            "365",
            "-subj",
            "/CN=local",
            "-addext",
            "subjectAltName=IP:127.0.0.1",
            "-keyout",
            "key.pem",
            "-out",
            "cert.pem",
        ],
        cwd=DIR,
        check=True,
        capture_output=True,
    )
    for reservation in sockets:
        reservation.close()
    start_control_plane(ports[0], f"https://127.0.0.1:{ports[1]}", f"https://127.0.0.1:{ports[2]}", toleration)
    for name in setting("nodes"):
        start_node(name)
    print(f"{count} nodes up in {DIR}")


def main() -> None:
    exports = {"KUBE_CLUSTER_DIR": str(DIR), "KUBECONFIG": f"{DIR}/kubeconfig", "KUBECACHEDIR": f"{DIR}/cache"}
    match sys.argv[1:]:
        case ["up", *size] if len(size) < 2:
            times = [os.getenv("KUBE_CLUSTER_TIMEOUT", "10"), os.getenv("KUBE_CLUSTER_TOLERATION", "5")]
            if not re.fullmatch(r"[1-9]\d?,[1-9]\d*,\d+", ",".join(numbers := (size or ["4"]) + times)):
                sys.exit("the node count must be 1 to 99, and the times whole seconds")
            up(*map(int, numbers))
        case ["down"]:
            if SETTINGS.exists():
                for name in setting("nodes") + CONTROL_PLANE[::-1]:
                    power_off(name)
                shutil.rmtree(DIR)
        case ["env"]:
            print("export", *(f"{name}={shlex.quote(value)}" for name, value in exports.items()))
            print(f'export PATH={shlex.quote(f"{DIR}/bin")}:"$PATH"')
        case ["status"]:
            for name in CONTROL_PLANE + setting("nodes"):
                print(name, "on" if pid_of(name) else "off", flush=True)
            sys.exit(subprocess.call([DIR / "bin/kubectl", "get", "nodes,jobs,pods", "-A", "-owide"], env=exports))
        case ["kill-node" | "start-node" as command, name]:
            if name not in setting("nodes"):
                sys.exit(f"no such node: {name!r}")
            (power_off if command == "kill-node" else start_node)(name)
        case ["freeze-node", name]:
            freeze_trees(processes_of(name))
        case ["logs", pod]:
            log = DIR / "log" / f"{pod.replace('/', '_') if '/' in pod else f'default_{pod}'}.log"
            sys.stdout.buffer.write(log.read_bytes() if log.is_file() else sys.exit(f"no pod {pod!r} has run"))
        case ["_node", name]:
            run_node(name)
        case ["_pod", path, uid]:
            run_pod(path, uid)
        case other:
            print(__doc__, end="")
            sys.exit(0 if other in ([], ["help"], ["-h"], ["--help"]) else 2)


if __name__ == "__main__":
    main()
