"""Metadata services on loopback. Each refuses what its provider's documentation says it refuses."""

import json
import secrets
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

NOT_FOUND = 404, "<html><body><h1>404 - Not Found</h1></body></html>"


class Service:
    """As it stands, a server that knows no path."""

    def __init__(self):
        self.requests = []
        self.items = {}
        self.fault = None
        """A reply for every request, in place of the right one."""
        service = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                url = urlsplit(self.path)
                reply = service.fault or service.answer(
                    self.command, url.path, parse_qs(url.query), self.headers
                )
                service.requests.append((self.command, url.path))
                if reply == "silence":
                    self.rfile.read()  # until the client gives up
                elif reply != "hang up":
                    status, body = reply
                    self.send_response(status)
                    self.send_header("Content-Length", str(len(body.encode())))
                    self.end_headers()
                    self.wfile.write(body.encode())

            do_PUT = do_POST = do_GET

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def answer(self, method, path, query, headers):
        return (200, self.items[path]) if method == "GET" and path in self.items else NOT_FOUND

    def polls(self):
        return self.requests.count(("GET", self.notice_path))

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class _WithTokens(Service):
    def __init__(self):
        super().__init__()
        self.items["/latest/meta-data/instance-id"] = "i-0123456789abcdef0"
        self.tokens = set()
        self.tokens_are_required = True
        self.is_beyond_hop_limit = False

    def answer(self, method, path, query, headers):
        if (method, path) == ("PUT", "/latest/api/token"):
            if not 1 <= int(headers.get(f"{self.header}-ttl-seconds", 0)) <= 21600:
                return 400, "Bad Request"
            self.tokens.add(token := secrets.token_urlsafe() + "==")
            return "silence" if self.is_beyond_hop_limit else (200, token)
        token = headers.get(self.header)
        if token not in self.tokens and (token or self.tokens_are_required):
            return self.refusal
        return super().answer(method, path, query, headers)


class Aws(_WithTokens):
    header, refusal = "X-aws-ec2-metadata-token", (401, "")
    notice_path = "/latest/meta-data/spot/instance-action"
    cause = "AWS will terminate this instance at 2030-09-18T08:22:00Z"

    def reclaim(self):
        self.items[self.notice_path] = '{"action": "terminate", "time": "2030-09-18T08:22:00Z"}'

    def warn(self):
        path = "/latest/meta-data/events/recommendations/rebalance"
        self.items[path] = '{"noticeTime": "2030-09-18T08:10:00Z"}'


class Alibaba(_WithTokens):
    header, refusal = "X-aliyun-ecs-metadata-token", (403, "Forbidden")
    notice_path = "/latest/meta-data/instance/spot/termination-time"
    cause = "Alibaba Cloud will release this instance at 2030-04-07T17:03:00Z"

    def reclaim(self):
        self.items[self.notice_path] = "2030-04-07T17:03:00Z"


class Gcp(Service):
    notice_path = "/computeMetadata/v1/instance/preempted"
    maintenance_path = "/computeMetadata/v1/instance/maintenance-event"
    cause = "GCP has preempted this instance"

    def __init__(self):
        super().__init__()
        self.items["/computeMetadata/v1/instance/id"] = "4520031799277581759"
        self.items |= {self.notice_path: "FALSE", self.maintenance_path: "NONE"}

    def answer(self, method, path, query, headers):
        if headers.get("Metadata-Flavor") != "Google":
            return 403, "Missing Metadata-Flavor:Google header."
        return super().answer(method, path, query, headers)

    def reclaim(self):
        self.items[self.notice_path] = "TRUE"

    def warn(self):
        self.items[self.maintenance_path] = "TERMINATE_ON_HOST_MAINTENANCE"


class Azure(Service):
    notice_path = "/metadata/scheduledevents"
    name_path = "/metadata/instance/compute/name"
    cause = "Azure has scheduled Preempt for this machine"

    def __init__(self):
        super().__init__()
        self.events = []
        self.items[self.name_path] = "pool_1"
        # None of these is a reason for this machine to act.
        self.schedule("Preempt", ["pool_10", "pool_2"])
        self.schedule("Freeze", ["pool_1"])

    def answer(self, method, path, query, headers):
        needs_format = path == self.name_path and query.get("format") != ["text"]
        if headers.get("Metadata") != "true" or "api-version" not in query or needs_format:
            return 400, '{"error": "Bad request."}'
        return super().answer(method, path, query, headers)

    def schedule(self, kind, machines):
        self.events.append(
            {
                "EventId": secrets.token_hex(16),
                "EventType": kind,
                "ResourceType": "VirtualMachine",
                "Resources": machines,
                "EventStatus": "Scheduled",
                "NotBefore": "Thu, 19 Sep 2030 18:29:47 GMT",
            }
        )
        document = {"DocumentIncarnation": len(self.events), "Events": self.events}
        self.items[self.notice_path] = json.dumps(document)

    def reclaim(self):
        self.schedule("Preempt", ["pool_0", "pool_1"])

    def warn(self):
        self.schedule("Redeploy", ["pool_1"])


SERVICES = {"aws": Aws, "gcp": Gcp, "azure": Azure, "alibaba": Alibaba}
