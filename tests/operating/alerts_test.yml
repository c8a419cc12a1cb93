# For `promtool test rules`. Each alert has a case that fires it, beside one that must not.
rule_files:
  - ../../deploy/monitoring/alerts.yml
evaluation_interval: 1m

tests:
  - name: A daemon that stays away is down, and one that restarts once is not
    interval: 1m
    input_series:
      - {series: 'up{job="membroker",instance="a"}', values: 1 0 0 0 0}
      - {series: 'up{job="membroker",instance="b"}', values: 1 1 1 0 1}
      - {series: 'up{job="other",instance="c"}', values: 0x4}
      - {series: 'membroker_start_time_seconds{instance="a"}', values: 1 2 3 4 4}
      - {series: 'membroker_start_time_seconds{instance="b"}', values: 1 1 1 1 2}
    alert_rule_test:
      - eval_time: 3m
        alertname: MembrokerDown
        exp_alerts:
          - exp_labels: {severity: critical, job: membroker, instance: a}
            exp_annotations:
              summary: The daemon on a does not answer, so no new memory is granted.
      - eval_time: 4m
        alertname: MembrokerRestarting
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: The daemon on a has restarted 3 times in 15 minutes.

  - name: Trouble is told for the device that has it
    interval: 1m
    input_series:
      - {series: 'membroker_device_healthy{instance="a",device="0"}', values: 0x20}
      - {series: 'membroker_device_healthy{instance="a",device="1"}', values: 1x20}
      - {series: 'membroker_longest_wait_seconds{instance="a",device="0"}', values: 150x20}
      - {series: 'membroker_longest_wait_seconds{instance="a",device="1"}', values: 30x20}
      - {series: 'membroker_grant_seconds_bucket{instance="a",device="0",le="0.5"}', values: 0+1x20}
      - {series: 'membroker_grant_seconds_bucket{instance="a",device="0",le="2.5"}', values: 0+2x20}
      - {series: 'membroker_grant_seconds_bucket{instance="a",device="0",le="+Inf"}', values: 0+2x20}
      - {series: 'membroker_grant_seconds_bucket{instance="a",device="1",le="0.5"}', values: 0+99x20}
      - {series: 'membroker_grant_seconds_bucket{instance="a",device="1",le="2.5"}', values: 0+100x20}
      - {series: 'membroker_grant_seconds_bucket{instance="a",device="1",le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - eval_time: 1m
        alertname: MembrokerDeviceUnhealthy
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, device: "0"}
            exp_annotations:
              summary: Device 0 on a grants no memory.
      - eval_time: 1m
        alertname: MembrokerLongWait
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, device: "0"}
            exp_annotations:
              summary: A request has waited 2m 30s for device 0 on a.
      - eval_time: 15m
        alertname: MembrokerSlowGrants
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, device: "0"}
            exp_annotations:
              summary: The driver is slow to allocate on device 0 on a.

  - name: On cards of 24 GiB, the contexts of clients are not taken for outsiders
    interval: 1m
    input_series:
      # Ten contexts alone.
      - {series: 'membroker_device_size_bytes{instance="a",device="0"}', values: 25769803776x20}
      - {series: 'membroker_clients{instance="a",device="0"}', values: 10x20}
      - {series: 'membroker_device_bytes{instance="a",device="0",state="unmanaged"}', values: 6710886400x20}
      # Ten contexts and 9 GiB.
      - {series: 'membroker_device_size_bytes{instance="a",device="1"}', values: 25769803776x20}
      - {series: 'membroker_clients{instance="a",device="1"}', values: 10x20}
      - {series: 'membroker_device_bytes{instance="a",device="1",state="unmanaged"}', values: 16374562816x20}
      # No client, and 12 GiB.
      - {series: 'membroker_device_size_bytes{instance="a",device="2"}', values: 25769803776x20}
      - {series: 'membroker_clients{instance="a",device="2"}', values: 0x20}
      - {series: 'membroker_device_bytes{instance="a",device="2",state="unmanaged"}', values: 12884901888x20}
      # No client, and 2 GiB beside much that is held.
      - {series: 'membroker_device_size_bytes{instance="a",device="3"}', values: 25769803776x20}
      - {series: 'membroker_clients{instance="a",device="3"}', values: 0x20}
      - {series: 'membroker_device_bytes{instance="a",device="3",state="unmanaged"}', values: 2147483648x20}
      - {series: 'membroker_device_bytes{instance="a",device="3",state="held"}', values: 21474836480x20}
    alert_rule_test:
      - eval_time: 15m
        alertname: MembrokerUnmanagedMemory
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, device: "1"}
            exp_annotations:
              summary: 37.5% of device 1 on a is used outside the broker, beyond the contexts of its clients.
          - exp_labels: {severity: warning, instance: a, device: "2"}
            exp_annotations:
              summary: 50% of device 2 on a is used outside the broker, beyond the contexts of its clients.

  - name: One deadlock counts, but other refusals only if they go on and no cap explains them
    interval: 1m
    input_series:
      - series: membroker_refusals_total{instance="a",device="0",source="physical",reason="no_room"}
        values: 0+1x20
      - series: membroker_refusals_total{instance="a",device="1",source="physical",reason="deadlock"}
        values: 0 0 1x18
      - series: membroker_refusals_total{instance="a",device="1",source="reservation_limit",reason="no_room"}
        values: 0+5x20
    alert_rule_test:
      - eval_time: 3m
        alertname: MembrokerDeadlock
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, device: "1"}
            exp_annotations:
              summary: A request on device 1 on a was refused to end a deadlock.
      - eval_time: 20m
        alertname: MembrokerDeadlock
      - eval_time: 20m
        alertname: MembrokerRefusing
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, device: "0"}
            exp_annotations:
              summary: Device 0 on a keeps refusing requests that no cap forbids.

  - name: A full domain matters only if it wants more
    interval: 1m
    input_series:
      - {series: 'membroker_domain_max_bytes{instance="a",device="0",domain="waits"}', values: 100x20}
      - {series: 'membroker_domain_held_bytes{instance="a",device="0",domain="waits"}', values: 95x20}
      - {series: 'membroker_domain_waiters{instance="a",device="0",domain="waits"}', values: 1x20}
      - {series: 'membroker_domain_max_bytes{instance="a",device="0",domain="refused"}', values: 100x20}
      - {series: 'membroker_domain_held_bytes{instance="a",device="0",domain="refused"}', values: 95x20}
      - {series: 'membroker_domain_refusals_total{instance="a",device="0",domain="refused"}', values: 0+1x20}
      - {series: 'membroker_domain_max_bytes{instance="a",device="0",domain="content"}', values: 100x20}
      - {series: 'membroker_domain_held_bytes{instance="a",device="0",domain="content"}', values: 100x20}
      - {series: 'membroker_domain_waiters{instance="a",device="0",domain="content"}', values: 0x20}
      - {series: 'membroker_domain_held_bytes{instance="a",device="0",domain="uncapped"}', values: 100x20}
      - {series: 'membroker_domain_waiters{instance="a",device="0",domain="uncapped"}', values: 1x20}
    alert_rule_test:
      - eval_time: 20m
        alertname: MembrokerDomainAtCap
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, device: "0", domain: waits}
            exp_annotations:
              summary: Domain waits is held back by its cap on device 0 on a.
          - exp_labels: {severity: warning, instance: a, device: "0", domain: refused}
            exp_annotations:
              summary: Domain refused is held back by its cap on device 0 on a.

  - name: Lost records are told while they are news
    interval: 1m
    input_series:
      - {series: 'membroker_events_lost_total{instance="a",ring="activity"}', values: 0 0 7x18}
      - {series: 'membroker_events_lost_total{instance="a",ring="failures"}', values: 3x20}
    alert_rule_test:
      - eval_time: 5m
        alertname: MembrokerEventsLost
        exp_alerts:
          - exp_labels: {severity: info, instance: a, ring: activity}
            exp_annotations:
              summary: A follower of the activity ring on a has lost records.
      - eval_time: 20m
        alertname: MembrokerEventsLost
