# Part of Envoy's bootstrap. It turns the policy and the rule in Tidegate's stat names into labels, so that
# /stats/prometheus shows tidegate_allowed{policy="shop",rule="api"} and tidegate_memory_bytes{policy="shop"}.
stats_config:
  stats_tags:
    - tag_name: policy
      regex: '^wasmcustom\.tidegate\.(policy\.([^.]+)\.)'
    - tag_name: rule
      regex: '^wasmcustom\.tidegate\.policy\.[^.]+\.(rule\.([^.]+)\.)'
