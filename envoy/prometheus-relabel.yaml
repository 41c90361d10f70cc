# Part of a Prometheus scrape job, for proxies whose bootstrap cannot take examples/stats-tags.yaml.
# It makes the same metrics from the plain names, in which a '-' has already become '_'.
metric_relabel_configs:
  - source_labels: [__name__]
    regex: &by_rule tidegate_policy_(.+?)_rule_(.+)_(allowed|rejected|would_reject|delayed|banned)
    target_label: policy
  - {source_labels: [__name__], regex: *by_rule, target_label: rule, replacement: $2}
  - {source_labels: [__name__], regex: *by_rule, target_label: __name__, replacement: tidegate_$3}
  - source_labels: [__name__]
    regex: &by_policy tidegate_policy_(.+)_(evicted|cas_retries|damaged_pages|untrusted_address|memory_bytes|memory_limit_bytes|redis_[a-z_]+)
    target_label: policy
  - {source_labels: [__name__], regex: *by_policy, target_label: __name__, replacement: tidegate_$2}
