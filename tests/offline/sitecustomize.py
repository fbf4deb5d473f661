"""On PYTHONPATH, stops every Python process from reaching the network, and notes each attempt in $NETWORK_LOG."""

import os
import socket
import sys

_LOOK_UPS = ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr", "socket.getnameinfo")
_SENDS = ("socket.connect", "socket.sendto", "socket.sendmsg")


def _note(line):
    with open(os.environ["NETWORK_LOG"], "a") as log:  # noqa: PTH123
        print(line, file=log)


def _audit(event, arguments):
    if event in _LOOK_UPS or (event in _SENDS and arguments[0].family != socket.AF_UNIX):
        _note(f"{event} {arguments}")
        raise PermissionError("The network is out of bounds.")
    if event == "import" and arguments[0] == "mlflow":
        _note(f"mlflow is imported with MLFLOW_DISABLE_TELEMETRY={os.environ.get('MLFLOW_DISABLE_TELEMETRY')}")


sys.addaudithook(_audit)
_note("watching")
