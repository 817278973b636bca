#!/usr/bin/python3
"""metadata.py PROVIDER: stands for a cloud's metadata service, on 127.0.0.1:8169 in a guest.

It answers as the provider documents, and as badly as the provider allows: the first answer is slow,
AWS's tokens expire after a few uses, and some requests are throttled or fail. /run/cloud/event names
the event that stands, and its time. Each acknowledgement is appended to /run/cloud/acknowledged, with
the daemon's last fact at that moment.
"""

import hashlib
import hmac
import itertools
import json
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

Answer = tuple[int, str]

PROVIDER = sys.argv[1]
STATE = Path("/run/cloud")
SECRET, SESSION = "secret", "session"
NOT_FOUND: Answer = (404, "")
requests = itertools.count()
token_uses: dict[str, int] = {}


def event() -> tuple[str, time.struct_time]:
    kind, at = ((STATE / "event").read_text().split() + ["", ""])[:2]
    return kind, time.gmtime(int(at or 0))


def acknowledge(what: str) -> None:
    facts = subprocess.run(["node-watcher", "facts"], capture_output=True, text=True, check=True).stdout
    with (STATE / "acknowledged").open("a") as log:
        print(what, facts.splitlines()[-1], file=log)


class Handler(BaseHTTPRequestHandler):
    def answer(self) -> None:
        number, url = next(requests), urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        time.sleep(8 if number == 0 else 0)
        provider = {"aws": self.aws, "gce": self.gce, "azure": self.azure}[PROVIDER]
        self.etag = ""
        status, text = {5: (429, ""), 12: (503, "")}.get(number % 23) or provider(url.path, parse_qs(url.query), body)
        self.send_response(status)
        if PROVIDER == "gce":
            self.send_header("Metadata-Flavor", "Google")
            self.send_header("ETag", self.etag)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    do_GET = do_PUT = do_POST = answer

    def aws(self, path: str, _: dict[str, list[str]], body: str) -> Answer:
        if path == "/":
            return self.autoscaling(body)
        if (self.command, path) == ("PUT", "/latest/api/token"):
            token = f"token-{len(token_uses)}"
            token_uses[token] = 10
            return (200, token) if self.headers["X-aws-ec2-metadata-token-ttl-seconds"] else (400, "")
        token = self.headers.get("X-aws-ec2-metadata-token", "")
        if token_uses.get(token, 0) == 0:
            return 401, ""
        token_uses[token] -= 1
        kind, at = event()
        maintenance = {"Code": "system-maintenance", "State": "active", "NotBefore": time.strftime("%d %b %Y %H:%M:%S GMT", at)}
        pages = {
            "instance-id": "i-1",
            "placement/region": "eu-west-1",
            "iam/security-credentials/": "node",
            "iam/security-credentials/node": json.dumps({"AccessKeyId": "id", "SecretAccessKey": SECRET, "Token": SESSION}),
            "autoscaling/target-lifecycle-state": "Terminated" if kind == "waits" else "InService",
            "events/maintenance/scheduled": json.dumps([maintenance] if kind == "harmless" else []),
        }
        if kind == "spot":
            pages["spot/instance-action"] = json.dumps({"action": "terminate", "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", at)})
        page = pages.get(path.removeprefix("/latest/meta-data/"))
        return NOT_FOUND if page is None else (200, page)

    def autoscaling(self, body: str) -> Answer:
        def digest(text: str) -> str:
            return hashlib.sha256(text.encode()).hexdigest()

        date, names = self.headers["X-Amz-Date"], ["content-type", "host", "x-amz-date", "x-amz-security-token"]
        request = ["POST", "/", "", *(f"{it}:{self.headers[it]}" for it in names), "", ";".join(names), digest(body)]
        scope, key = [date[:8], "eu-west-1", "autoscaling", "aws4_request"], f"AWS4{SECRET}".encode()
        for part in [*scope, "\n".join(["AWS4-HMAC-SHA256", date, "/".join(scope), digest("\n".join(request))])]:
            key = hmac.digest(key, part.encode(), "sha256")
        if not self.headers["Authorization"].endswith(key.hex()) or self.headers["X-Amz-Security-Token"] != SESSION:
            return 403, "<ErrorResponse><Error><Code>SignatureDoesNotMatch</Code></Error></ErrorResponse>"
        form = {name: values[0] for name, values in parse_qs(body).items()}
        if form["Action"] == "CompleteLifecycleAction":
            acknowledge(" ".join(form[it] for it in ["AutoScalingGroupName", "LifecycleHookName", "InstanceId", "LifecycleActionResult"]))
        namespace = "http://autoscaling.amazonaws.com/doc/2011-01-01/"
        return 200, f'<R xmlns="{namespace}"><member><AutoScalingGroupName>a&amp;b</AutoScalingGroupName></member></R>'

    def gce(self, path: str, query: dict[str, list[str]], _: str) -> Answer:
        def value() -> str | None:
            kind = event()[0]
            return {
                "preempted": "TRUE" if kind == "spot" else "FALSE",
                "maintenance-event": {"harmless": "MIGRATE_ON_HOST_MAINTENANCE", "shared": "TERMINATE_ON_HOST_MAINTENANCE"}.get(kind, "NONE"),
            }.get(path.removeprefix("/computeMetadata/v1/instance/"))

        if self.headers["Metadata-Flavor"] != "Google":
            return 403, ""
        end = time.monotonic() + int(query.get("timeout_sec", ["0"])[0])
        while query.get("last_etag") == [value()] and time.monotonic() < end:
            time.sleep(0.2)
        self.etag = value() or ""
        return (200, self.etag) if self.etag else NOT_FOUND

    def azure(self, path: str, query: dict[str, list[str]], body: str) -> Answer:
        if self.headers["Metadata"] != "true" or "api-version" not in query:
            return 400, ""
        if path == "/metadata/instance/compute/name":
            return 200, "set_1"
        if self.command == "POST":
            acknowledge(json.loads(body)["StartRequests"][0]["EventId"])
            return 200, ""
        kind, at = event()
        kinds = {
            "harmless": [("Freeze", ["set_1"]), ("Reboot", ["set_2"])],
            "shared": [("Redeploy", ["set_1", "set_2"])],
            "waits": [("Terminate", ["set_1"])],
            "spot": [("Preempt", ["set_1"])],
        }
        common = {"EventStatus": "Scheduled", "ResourceType": "VirtualMachine", "NotBefore": time.strftime("%a, %d %b %Y %H:%M:%S GMT", at)}
        events = [{"EventId": f"id-{name}", "EventType": name, "Resources": names, **common} for name, names in kinds.get(kind, [])]
        return 200, json.dumps({"DocumentIncarnation": 1, "Events": events})


ThreadingHTTPServer(("127.0.0.1", 8169), Handler).serve_forever()
