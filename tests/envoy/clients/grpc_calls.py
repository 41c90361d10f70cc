"""Calls each service twice, and prints the status and metadata of each call."""

import json
import sys

import grpc


def call(channel, service):
    future = channel.unary_unary(f"/{service}/Get").future(b"", timeout=60)
    return {"code": future.code().name, "metadata": dict([*future.initial_metadata(), *future.trailing_metadata()])}


with grpc.insecure_channel(f"127.0.0.1:{sys.argv[1]}", options=[("grpc.enable_http_proxy", 0)]) as channel:
    print(json.dumps({service: [call(channel, service), call(channel, service)] for service in ["plain", "custom"]}))
