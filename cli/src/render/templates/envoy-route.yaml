route:
  cluster: ${cluster}
  # Envoy's default would cut off every response, and so every event stream, after 15 s.
  timeout: 0s
