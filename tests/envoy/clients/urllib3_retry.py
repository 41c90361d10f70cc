"""Asks for each path until urllib3 has had to retry or has given up, and prints what happened."""

import json
import sys

import urllib3

pool = urllib3.HTTPConnectionPool("127.0.0.1", int(sys.argv[1]), retries=urllib3.Retry(total=3), timeout=60)
results = {}
for name in ["seconds", "date", "never"]:
    for _ in range(10):
        response = pool.request("GET", f"/{name}")
        if response.retries.history or response.status != 200:
            break
    results[name] = {"status": response.status, "retried_after": [tried.status for tried in response.retries.history]}
print(json.dumps(results))
