"""Enough of wandb's server, on loopback, for its real client to start, resume and stream a run."""

import contextlib
import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        if self.path.endswith("/file_stream"):
            answer = self.stream(self.path.split("/")[-2], request)
        else:
            answer = {"data": self.query(request["query"], request.get("variables") or {})}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def stream(self, run, request):
        if history := request.get("files", {}).get("wandb-history.jsonl"):
            self.server.runs[run][history["offset"] :] = map(json.loads, history["content"])
        return {"exitcode": None, "limits": {}}

    def query(self, query, variables):
        runs, name = self.server.runs, variables.get("name")
        project = {"id": "1", "name": "moe-recipes", "entity": {"id": "1", "name": "me"}}
        if "mutation UpsertBucket" in query:
            if name:
                runs.setdefault(name, [])
            return {"upsertBucket": {"bucket": {"id": "1", "name": name, "project": project, "historyLineCount": 0}}}
        if "query RunResumeStatus" in query:
            if name not in runs:
                return {"model": project | {"bucket": None}}
            counts = {"historyLineCount": len(runs[name]), "eventsLineCount": 0, "logLineCount": 0}
            tails = {"historyTail": json.dumps([json.dumps(row) for row in runs[name][-1:]]), "eventsTail": "[]"}
            rest = {"id": "1", "name": name, "config": "{}", "summaryMetrics": "{}", "wandbConfig": '{"t": 1}'}
            return {"model": project | {"bucket": counts | tails | rest}}
        if "mutation CreateRunFiles" in query:
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}
        return {"viewer": {"id": "1", "entity": "me", "username": "me", "flags": "{}", "teams": {"edges": []}}}

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving():
    """Its `runs` has each run's rows, by id."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.runs = {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
