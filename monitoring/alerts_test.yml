# promtool test rules monitoring/alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: a leak that lasts is one alert, however many workers have it
    interval: 1m
    input_series:
      - series: leakhunt_leak_info{process="api", worker="0", kind="native", place="app.py:12"}
        values: 1x30
      - series: leakhunt_leak_info{process="api", worker="1", kind="native", place="app.py:12"}
        values: 1x30
      - series: leakhunt_leak_info{process="api", worker="1", kind="gpu"}
        values: _x10 1x20
    alert_rule_test:
      - { eval_time: 14m, alertname: LeakhuntLeak }
      - eval_time: 16m
        alertname: LeakhuntLeak
        exp_alerts:
          - &native
            exp_labels: { severity: warning, process: api, kind: native, place: "app.py:12" }
            exp_annotations:
              summary: api has a native leak at app.py:12
              description: &report
                Run `leakhunt report` on the run's folder for the rate, the stack and what to do.
      - eval_time: 28m
        alertname: LeakhuntLeak
        exp_alerts:
          - *native
          - exp_labels: { severity: warning, process: api, kind: gpu }
            exp_annotations: { summary: api has a gpu leak, description: *report }

  - name: a leak in all replicas is told from one in a single replica
    interval: 1m
    input_series:
      - { series: 'leakhunt_verdict{job="api", instance="a", verdict="leak"}', values: 1x30 }
      - { series: 'leakhunt_verdict{job="api", instance="b", verdict="leak"}', values: 1x30 }
      - { series: 'leakhunt_verdict{job="batch", instance="c", verdict="leak"}', values: 1x30 }
      - { series: 'leakhunt_leak_info{job="api", instance="a", leak="1f", worker="0"}', values: 1x30 }
      - { series: 'leakhunt_leak_info{job="api", instance="a", leak="1f", worker="1"}', values: 1x30 }
      - { series: 'leakhunt_leak_info{job="api", instance="b", leak="1f", worker="0"}', values: 1x30 }
      - { series: 'leakhunt_leak_info{job="api", instance="b", leak="2e", worker="0"}', values: 1x30 }
      - { series: 'leakhunt_leak_info{job="batch", instance="c", leak="3d"}', values: 1x30 }
    alert_rule_test:
      - eval_time: 20m
        alertname: LeakhuntLeakInAllReplicas
        exp_alerts:
          - exp_labels: { severity: info, job: api, leak: 1f }
            exp_annotations:
              summary: All 2 replicas of api have leak 1f
              description: Ordinary traffic sets it off. Look at the latest release, or roll it back.
      - eval_time: 20m
        alertname: LeakhuntLeakInOneReplica
        exp_alerts:
          - exp_labels: { severity: info, job: api, instance: b, leak: 2e }
            exp_annotations:
              summary: Of the replicas of api, only b has leak 2e
              description: Look at what is different there, such as its clients, its release or its host.

  - name: a cache that is full after ten minutes pages nobody
    interval: 1m
    input_series:
      - series: leakhunt_leak_info{process="api", worker="0", kind="python", place="app.py:3"}
        values: 1x10 stale
    alert_rule_test:
      - { eval_time: 10m, alertname: LeakhuntLeak }
      - { eval_time: 16m, alertname: LeakhuntLeak }

  - name: only a host leak that will reach the limit within hours is critical
    interval: 1m
    input_series:
      - { series: 'leakhunt_memory_limit_bytes{process="fast"}', values: 8200x30 }
      - { series: 'leakhunt_memory_bytes{process="fast", part="native_heap"}', values: 600x30 }
      - { series: 'leakhunt_memory_bytes{process="fast", part="files"}', values: 400x30 }
      - { series: 'leakhunt_leak_bytes_per_second{process="fast", kind="native"}', values: 1x30 }
      - { series: 'leakhunt_leak_bytes_per_second{process="fast", kind="python"}', values: 1x30 }
      - { series: 'leakhunt_memory_limit_bytes{process="slow"}', values: 99000x30 }
      - { series: 'leakhunt_memory_bytes{process="slow", part="files"}', values: 400x30 }
      - { series: 'leakhunt_leak_bytes_per_second{process="slow", kind="native"}', values: 1x30 }
      - { series: 'leakhunt_leak_bytes_per_second{process="slow", kind="gpu"}', values: 999x30 }
      - { series: 'leakhunt_memory_limit_bytes{process="full"}', values: 400x30 }
      - { series: 'leakhunt_memory_bytes{process="full", part="files"}', values: 400x30 }
      - { series: 'leakhunt_leak_bytes_per_second{process="full", kind="native"}', values: 0x30 }
      - { series: 'leakhunt_memory_limit_bytes{process="a (recycled)"}', values: 800x30 }
      - { series: 'leakhunt_memory_bytes{process="a (recycled)", part="files"}', values: 400x30 }
      - series: leakhunt_leak_bytes_per_second{process="a (recycled)", kind="native"}
        values: 1x30
    alert_rule_test:
      - { eval_time: 14m, alertname: LeakhuntLeakNearsLimit }
      - eval_time: 20m
        alertname: LeakhuntLeakNearsLimit
        exp_alerts:
          - exp_labels: { severity: critical, process: fast }
            exp_annotations:
              summary: A leak will take fast to its memory limit in 1h 0m 0s
              description:
                Restart it or raise the limit, then run `leakhunt report` on the run's folder.

  - name: page cache does not fill a cgroup, and one with no limit is never full
    interval: 1m
    input_series:
      - { series: 'leakhunt_cgroup_charge_bytes{instance="full"}', values: 970x30 }
      - { series: 'leakhunt_cgroup_page_cache_bytes{instance="full"}', values: 20x30 }
      - { series: 'leakhunt_cgroup_limit_bytes{instance="full"}', values: 1000x30 }
      - { series: 'leakhunt_cgroup_charge_bytes{instance="cached"}', values: 990x30 }
      - { series: 'leakhunt_cgroup_page_cache_bytes{instance="cached"}', values: 500x30 }
      - { series: 'leakhunt_cgroup_limit_bytes{instance="cached"}', values: 1000x30 }
      - { series: 'leakhunt_cgroup_charge_bytes{instance="unlimited"}', values: 990x30 }
      - { series: 'leakhunt_cgroup_page_cache_bytes{instance="unlimited"}', values: 0x30 }
    alert_rule_test:
      - { eval_time: 9m, alertname: LeakhuntCgroupNearLimit }
      - eval_time: 11m
        alertname: LeakhuntCgroupNearLimit
        exp_alerts:
          - exp_labels: { severity: warning, instance: full }
            exp_annotations:
              summary: The cgroup holds 95% of its limit, page cache aside
              description: The OOM killer acts at 100%. See the verdict, or raise the limit.
