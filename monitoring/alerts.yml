# Alerts on the metrics of `leakhunt --metrics-port`. See docs/prometheus.md.
groups:
  - name: leakhunt
    rules:
      # A leak has the same `leak` label in every replica of a job.
      - record: leak:leakhunt_leaking_replicas:count
        expr: |
          count by (job, process, leak, kind, place) (
            max by (job, instance, process, leak, kind, place) (leakhunt_leak_info)
          )

      - record: job:leakhunt_replicas:count
        expr: count by (job) (max by (job, instance) (leakhunt_verdict))

      # A cache that fills at a steady pace looks like a leak until it is full: keep `for` longer
      # than that takes.
      - alert: LeakhuntLeak
        expr: leak:leakhunt_leaking_replicas:count
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.process }} has a {{ $labels.kind }} leak{{ with $labels.place }} at {{ . }}{{ end }}
          description: Run `leakhunt report` on the run's folder for the rate, the stack and what to do.

      - alert: LeakhuntLeakInAllReplicas
        expr: |
          leak:leakhunt_leaking_replicas:count
          == on (job) group_left () (job:leakhunt_replicas:count > 1)
        for: 15m
        labels:
          severity: info
        annotations:
          summary: All {{ $value }} replicas of {{ $labels.job }} have leak {{ $labels.leak }}
          description: Ordinary traffic sets it off. Look at the latest release, or roll it back.

      - alert: LeakhuntLeakInOneReplica
        expr: |
          max by (job, instance, process, leak, kind, place) (leakhunt_leak_info)
          and on (job, process, leak, kind, place) leak:leakhunt_leaking_replicas:count == 1
          and on (job) job:leakhunt_replicas:count > 1
        for: 15m
        labels:
          severity: info
        annotations:
          summary: Of the replicas of {{ $labels.job }}, only {{ $labels.instance }} has leak {{ $labels.leak }}
          description: Look at what is different there, such as its clients, its release or its host.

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
