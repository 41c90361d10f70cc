name: ${name}
${discovery}
connect_timeout: 1s
load_assignment:
  cluster_name: ${name}
  endpoints:
  - lb_endpoints:
    - endpoint:
        address: ${address}
${settings}
