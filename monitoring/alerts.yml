# Alerts on the metrics of `leakhunt --metrics-port`. See docs/prometheus.md.
groups:
  - name: leakhunt
    rules:
      # leakhunt exports a leak only once two looks in a row have found it. A cache that fills at
      # a steady pace still looks like one until it is full: keep `for` longer than that takes.
      - alert: LeakhuntLeak
        expr: max without (worker) (leakhunt_leak_info)
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.process }} has a {{ $labels.kind }} leak{{ with $labels.place }} at {{ . }}{{ end }}
          description: Run `leakhunt report` on the run's folder for the rate, the stack and what to do.

      # GPU memory is not charged to the host's limit, and a recycled worker's leak ends with it.
      - alert: LeakhuntLeakNearsLimit
        expr: |
          min without (worker) (
            clamp_min(leakhunt_memory_limit_bytes - sum without (part) (leakhunt_memory_bytes), 0)
            / (sum without (kind) (
              leakhunt_leak_bytes_per_second{kind!="gpu", process!~".* [(]recycled[)]"}
            ) > 0)
          ) < 4 * 3600
        for: 15m
        labels:
          severity: critical
        annotations:
          summary: >-
            A leak will take {{ $labels.process }} to its memory limit in {{ $value | humanizeDuration }}
          description: Restart it or raise the limit, then run `leakhunt report` on the run's folder.

      # The kernel gives page cache back before it kills anything.
      - alert: LeakhuntCgroupNearLimit
        expr: |
          (leakhunt_cgroup_charge_bytes - leakhunt_cgroup_page_cache_bytes)
          / leakhunt_cgroup_limit_bytes > 0.9
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The cgroup holds {{ $value | humanizePercentage }} of its limit, page cache aside
          description: The OOM killer acts at 100%. See the verdict, or raise the limit.
